"""The DataModules of tasks whose rows have labels."""

import abc
import collections
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from rnnhub.data.columns import UNLABELED, MissingValueError, capture_warnings, normalize_label, warn_once
from rnnhub.data.labels import LabelIndex, check_label_count
from rnnhub.data.loading.dataset import MemmapDataset
from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.data.split_source import SplitSource
from rnnhub.data.unlabeled import UnlabeledError
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec, PreprocessingContext
from rnnhub.training.preprocessing.optional_test import OptionalTestDataModule
from rnnhub.utils.errors import RnnhubError


class LabelStatistics(NamedTuple):
    """The result of one pass over a source's labels."""

    row_count: int
    is_single_label: bool  # whether every row has exactly one label
    counts: dict[str, int]  # of each label, as spelled in the data
    first_locations: dict[str, str]


class LabelContext(PreprocessingContext):
    def __init__(self, spec: InputSpec) -> None:
        super().__init__(spec)
        self.labels = LabelIndex(spec.config.labels)
        self.metadata["labels"] = self.labels.labels

    def check_known_labels(self) -> None:
        if unknown_labels := self.labels.labels[len(self.config.labels) :]:
            raise RnnhubError(
                f"The batch has the label {unknown_labels[0]!r:.40}, but the model has only "
                f"{', '.join(self.config.labels):.200}. Call module.build_model(rows) with the training rows first."
            )


class LabeledDataModule(TaskDataModule):
    config_fields: ClassVar[tuple[str, ...]] = ("labels",)

    @abc.abstractmethod
    def get_labels(self, record: Any) -> Sequence[str]: ...

    def get_label_statistics(self, split: str) -> LabelStatistics:
        """Return the statistics of the source of `split`, before the validation holdout."""
        return self.collect_statistics("labels", self.get_labels, split)

    def collect_statistics(self, name: str, get_labels: Callable[[Any], Sequence[str]], split: str) -> LabelStatistics:
        """Like `get_label_statistics`, for any labels of the records. `name` identifies them in the cache."""
        source_split = self.get_source_split(split)
        source_name = self.sources[source_split].name

        def fill(directory: Path) -> None:
            row_count, is_single_label = 0, True
            counts, first_locations = collections.Counter[str](), dict[str, str]()
            for record in self.iter_source_records(split):
                labels = get_labels(record)
                row_count, is_single_label = row_count + 1, is_single_label and len(labels) == 1
                for label in labels:
                    counts[label] += 1
                    first_locations.setdefault(label, record.location)
                check_label_count(len(counts), source_name)
            if not row_count:
                raise RnnhubError(f"{source_name} has no rows.")
            statistics = LabelStatistics(row_count, is_single_label, counts, first_locations)
            (directory / "statistics.json").write_text(json.dumps(statistics), "utf-8")

        directory = self.get_cache_entry(source_split, ("statistics", name), fill)
        return LabelStatistics(*json.loads((directory / "statistics.json").read_bytes()))

    def count_rows(self, split: str) -> int:
        return self.get_label_statistics(split).row_count

    def get_sample(self, record: Any) -> tuple[Any, str]:
        return self.get_text(record), " ".join(self.get_labels(record))

    def create_context(self, spec: InputSpec, split: str | None) -> LabelContext:
        return LabelContext(spec)

    def list_warnings(self, name: str, metadata: dict[str, Any], spec: InputSpec) -> list[str]:
        messages = super().list_warnings(name, metadata, spec)
        if unknown := metadata["labels"][len(spec.config.labels) :]:
            messages.append(f"{name} has labels that the model lacks, scored as errors: {', '.join(unknown):.200}.")
        return messages

    def iter_strata(self) -> Iterator[tuple[str, str]]:
        counts = self.get_label_statistics("train").counts
        for record in self.iter_source_records("train"):
            yield self.get_text(record), self.get_stratum(record, counts)

    def get_stratum(self, record: Any, counts: dict[str, int]) -> str:
        """Return the record's rarest label, which is the one that a split is most likely to lack."""
        return normalize_label(min(self.get_labels(record), key=counts.__getitem__, default=""))


class LabeledTextDataModule(OptionalTestDataModule, LabeledDataModule):
    """A DataModule that caches its parsed records as JSON, because preprocessing reads them five times or more."""

    @abc.abstractmethod
    def deserialize_record(self, fields: list[Any]) -> Any:
        """Rebuild a record from its JSON form."""

    def is_unlabeled(self, record: Any) -> bool:
        return set(self.get_labels(record)) <= {UNLABELED}

    def iter_label_flags(self, source: SplitSource) -> Iterator[bool]:
        try:
            for record in self.read_records(source):
                has_placeholder = UNLABELED in self.get_labels(record)
                yield not self.is_unlabeled(record) or (has_placeholder and self._is_placeholder_a_class)
        except MissingValueError as error:
            if AnnotationProbe(source, self.settings.model_dump()).has_annotations():
                raise
            raise UnlabeledError(str(error)) from error

    @functools.cached_property
    def _is_placeholder_a_class(self) -> bool:
        """GLUE labels its test rows -1, which is a real class if the training rows have it too."""
        records = self.read_records(self.sources["train"]) if "train" in self.sources else ()
        return any(UNLABELED in self.get_labels(record) for record in records)

    def iter_source_records(self, split: str) -> Iterator[Any]:
        with self._get_records_file(split).open(encoding="ascii") as file:
            yield from map(self.deserialize_record, map(json.loads, file))

    def get_dataset(self, split: str, model: HasInputSpec) -> MemmapDataset:
        self._get_records_file(split)  # logs the reader's warnings, even if the examples are cached
        return super().get_dataset(split, model)

    def _get_records_file(self, split: str) -> Path:
        source = self.sources[source_split := self.get_source_split(split)]

        def fill(directory: Path) -> None:
            with capture_warnings() as warnings, (directory / "records.jsonl").open("w", encoding="ascii") as file:
                file.writelines(f"{json.dumps(record)}\n" for record in self.read_records(source))
            (directory / "warnings.json").write_text(json.dumps(warnings), "ascii")

        file_names = [path.name for path in getattr(source, "paths", ())]  # they appear in each record's `location`
        directory = self.get_cache_entry(source_split, ("records", source.name, file_names), fill)
        for warning in json.loads((directory / "warnings.json").read_bytes()):  # repeated on a cache hit
            warn_once(warning)
        return directory / "records.jsonl"
