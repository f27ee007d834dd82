"""The HTTP handler for numeric sequences."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from rnnhub.data.readers.signals import Signal, SignalSettings
from rnnhub.tasks.base.numeric_handler import NumericHandler
from rnnhub.tasks.base.options import LabelOptions
from rnnhub.tasks.base.pipeline import Record
from rnnhub.tasks.signals.pipeline import SignalsPipeline
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

EXAMPLE_STEPS = 24


class SignalsParameters(SignalSettings, LabelOptions):
    pass


class SignalsHandler(NumericHandler):
    """A list of {label, score} by descending score; or for a regression model, each target's value by name."""

    pipeline: SignalsPipeline
    widget, parameters_class = "sequence", SignalsParameters
    default_parameters: ClassVar[Mapping[str, Any]] = {"top_k": None}

    def parse_parameters(self, values: Mapping[str, Any]) -> Settings:
        return super().parse_parameters({"top_k": "default", **values} if self.config.targets else values)

    def predict_batch(self, items: list[bytes | np.ndarray], parameters: SignalsParameters) -> list[Any]:
        sequences = [self._read_sequence(item, parameters) for item in items]
        return list(self.pipeline.predict(iter(sequences), parameters))

    def get_widget_settings(self) -> Record:
        return {"example": self._build_example_table(EXAMPLE_STEPS)}

    def _read_sequence(self, item: bytes | np.ndarray, settings: SignalSettings) -> Signal | np.ndarray:
        if isinstance(item, np.ndarray):
            return item
        with self._open_source(item, settings) as path:
            signals = self.pipeline.read_signals(path, settings)
        if len(signals) != 1:
            raise RnnhubError(f"The table holds {len(signals)} sequences. Send each in a separate request.")
        return signals[0]
