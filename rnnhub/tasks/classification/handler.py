"""The HTTP handler for Hugging Face's text-classification requests."""

from rnnhub.tasks.base.handler import LabelHandler
from rnnhub.tasks.classification.pipeline import ClassificationOptions


class ClassificationHandler(LabelHandler):
    parameters_class = ClassificationOptions
