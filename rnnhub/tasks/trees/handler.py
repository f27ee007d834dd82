"""The HTTP handler for Hugging Face's text-classification requests, and for labeled trees."""

from rnnhub.tasks.base.handler import LabelHandler
from rnnhub.tasks.trees.pipeline import TreeOptions


class TreeHandler(LabelHandler):
    widget, parameters_class, max_cost = "tree", TreeOptions, 10_000
