from rnnhub.tasks.counting.pipeline import CountingOptions

from rnnhub.tasks.base.handler import Handler


class CountingHandler(Handler):
    """A handler that returns {count} for each text."""

    widget, parameters_class = "scores", CountingOptions
