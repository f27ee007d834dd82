"""The classification DataModule: labeled texts."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from rnnhub.data.formats.annotation_tools import read_export
from rnnhub.data.loading.dataset import Example
from rnnhub.data.readers.classification import LabeledText, LabeledTextSettings, read_labeled_texts
from rnnhub.data.split_source import SplitSource
from rnnhub.tasks.classification.segments import encode_texts
from rnnhub.training.preprocessing.labeled import LabelContext, LabeledTextDataModule
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.errors import RnnhubError

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")


class ClassificationDataSettings(DataSettings, LabeledTextSettings):
    float_labels: Literal["classes"] | None = Field(
        None,
        description="With classes, each float label such as 3.8 is a class; otherwise it is an error.",
    )


class ClassificationDataModule(LabeledTextDataModule):
    settings_class = ClassificationDataSettings
    config_fields = ("labels", "multi_label", "segments")

    def read_records(self, source: SplitSource) -> Iterator[LabeledText]:
        return read_labeled_texts(source, self.settings)

    def deserialize_record(self, fields: list[Any]) -> LabeledText:
        return LabeledText(*fields)

    def get_text(self, record: LabeledText) -> str:
        return record.text

    def get_labels(self, record: LabeledText) -> Sequence[str]:
        return [record.label] if isinstance(record.label, str) else record.label

    def check_discrete_labels(self, labels: Sequence[str]) -> None:
        """Raise if all `labels` are numbers and some are not integers, unless data.float_labels allows them."""
        floats = [label for label in labels if not label.lstrip("+-").isdecimal()]
        if floats and all(map(_NUMBER_PATTERN.fullmatch, labels)) and not self.settings.float_labels:
            raise RnnhubError(
                f"{self.get_split_name('train')} has float labels such as {floats[0]}, but regression is not "
                "supported. Bin them into classes, or set data.float_labels=classes if each value is a class."
            )

    @functools.cached_property
    def _has_binary_annotations(self) -> bool:
        """Whether a row without labels is a rejected suggestion, which does not determine the true label."""
        exports = (read_export(source, self.settings) for source in self.sources.values())
        return any(export and export.is_binary for export in exports)

    def encode_records(self, records: list[LabeledText], context: LabelContext) -> Iterator[Example]:
        inputs = encode_texts(context.tokenizer, [record.text for record in records], context.config.segments)
        for record, columns in zip(records, inputs, strict=True):
            labels = sorted({context.labels[label] for label in self.get_labels(record)})
            if len(labels) != 1 and not context.config.multi_label:
                if not labels and self._has_binary_annotations:
                    context.record_warning(
                        "rows were rejected, so they have no gold label and are skipped", record.location
                    )
                    continue
                raise RnnhubError(f"{record.location} has {len(labels)} labels, but the model predicts exactly one.")
            yield columns | {"labels": labels}
