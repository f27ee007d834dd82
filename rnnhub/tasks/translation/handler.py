"""The HTTP handler for Hugging Face's translation requests."""

from collections.abc import Mapping
from typing import Any, ClassVar

from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Record, wrap_single_result
from rnnhub.tasks.translation.pipeline import TranslationOptions
from rnnhub.utils.settings import Settings

ATTENTION_COST = 5  # in beams: each returned translation needs another unbatched forward pass


class TranslationHandler(Handler):
    """For each text, {translation_text}. One text gives a list of one. Parameters may be inside generate_parameters."""

    widget, parameters_class = "translation", TranslationOptions
    max_parameters: ClassVar[Mapping[str, int]] = {"num_beams": 16, "num_return_sequences": 16}
    max_cost, cost_unit = 10_000, f"characters times beams (at least {ATTENTION_COST} for each text's attentions)"

    def parse_parameters(self, values: Mapping[str, Any]) -> Settings:
        if isinstance(nested := values.get("generate_parameters"), dict):
            values = {key: value for key, value in values.items() if key != "generate_parameters"} | nested
        return super().parse_parameters(values)

    def estimate_cost(self, item: str, parameters: TranslationOptions) -> float:
        attention_count = parameters.output_attentions * (parameters.num_return_sequences or 1)
        return len(item) * max(parameters.num_beams or self.config.num_beams, ATTENTION_COST * attention_count)

    def format_single_result(self, result: Record | list[Record]) -> list[Record]:
        return wrap_single_result(result)

    def get_widget_settings(self) -> Record:
        return super().get_widget_settings() | {"parameters": {"output_attentions": self.config.attention != "none"}}
