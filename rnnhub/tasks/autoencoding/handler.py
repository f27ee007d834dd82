"""The HTTP handler for Hugging Face's feature-extraction requests, and for reconstructions."""

from collections.abc import Mapping
from typing import Any, ClassVar

from rnnhub.tasks.autoencoding.pipeline import AutoencodingOptions
from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Record

DECODING_COST = 20  # relative to encoding, with the model's own beam width


class AutoencodingHandler(Handler):
    """For each text, its vector; or with reconstruct, {reconstruction_text, vector}."""

    widget, parameters_class = "vectors", AutoencodingOptions
    default_parameters: ClassVar[Mapping[str, Any]] = {"reconstruct": False, "output_vectors": True}
    max_parameters: ClassVar[Mapping[str, int]] = {"num_beams": 16}
    cost_unit = f"characters (times {DECODING_COST} with reconstruct, and more with a wider beam)"

    def estimate_cost(self, item: str, parameters: AutoencodingOptions) -> float:
        beam_ratio = max(1, (parameters.num_beams or 0) / self.config.num_beams)
        return len(item) * (DECODING_COST * beam_ratio if parameters.reconstruct else 1)

    def get_widget_settings(self) -> Record:
        return super().get_widget_settings() | {"parameters": {"reconstruct": True}}
