"""A toy task for tests/tasks/test_new_task.py: regression from a text to a count."""

from rnnhub.tasks.registry import Task, register_task

register_task(Task("counting", "Counting"))
