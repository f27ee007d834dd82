"""The HTTP handler for Hugging Face's feature-extraction requests."""

from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.embedding.pipeline import EmbeddingOptions


class EmbeddingHandler(Handler):
    """For each text, its vector."""

    widget, parameters_class = "vectors", EmbeddingOptions
