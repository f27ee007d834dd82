"""The tasks, one directory each.

One import below registers a task. It is a star import so that type checkers also see the task's public classes.
"""

# ruff: noqa: F403, I001 (the order of the imports is the order of `TASKS`)

from rnnhub.tasks.registry import TASKS as TASKS
from rnnhub.tasks.registry import Task as Task
from rnnhub.tasks.registry import get_task as get_task

from rnnhub.tasks.tagging import *
from rnnhub.tasks.classification import *
from rnnhub.tasks.embedding import *
from rnnhub.tasks.language_modeling import *
from rnnhub.tasks.translation import *
from rnnhub.tasks.autoencoding import *
from rnnhub.tasks.speech import *
from rnnhub.tasks.signals import *
from rnnhub.tasks.forecasting import *
from rnnhub.tasks.trees import *
