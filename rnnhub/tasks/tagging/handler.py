"""The HTTP handler for Hugging Face's token-classification requests."""

from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Record
from rnnhub.tasks.tagging.pipeline import TaggingOptions


class TaggingHandler(Handler):
    """For each text, a list of {entity_group, score, word, start, end}. Offsets count code points."""

    widget, parameters_class = "entities", TaggingOptions

    def get_widget_settings(self) -> Record:
        return super().get_widget_settings() | {"parameters": {"intent": bool(self.config.intents)}}
