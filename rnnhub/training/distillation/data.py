"""The DataModule of distillation."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rnnhub.data.columns import Row
from rnnhub.data.corpora import CORPORA, Corpus
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Example, MemmapDataset, write_examples
from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.data.readers.text import TextRecord
from rnnhub.data.sources import SAMPLES, open_splits
from rnnhub.data.split_source import SplitSource
from rnnhub.hub.resolve import get_public_name
from rnnhub.training.datamodule import TaskDataModule
from rnnhub.training.distillation.cache import TeacherCache, TeacherOutput
from rnnhub.training.distillation.pairing import PairedLoader
from rnnhub.training.distillation.passages import HeldOutIndex
from rnnhub.training.distillation.settings import DistillSettings
from rnnhub.training.distillation.teacher import Teacher
from rnnhub.training.distillation.text_store import TextStore, shuffle_texts
from rnnhub.training.distillation.transfer_text import TransferText
from rnnhub.training.preprocessing.code_digest import compute_code_digest
from rnnhub.training.preprocessing.encoding import HasInputSpec, InputSpec
from rnnhub.utils.cache import compute_digest, get_cache_directory
from rnnhub.utils.errors import RnnhubError

if TYPE_CHECKING:
    from rnnhub.training.distillation.module import DistillationModule


MAX_PSEUDO_LABELED_ROWS = 2000  # of each evaluation split that has no gold labels
PASSAGES_PER_GOLD_ROW = 4  # in a training step
PSEUDO_LABEL_SUFFIX = " (labelled by the teacher)"  # of a dataset's name in saved scores


@dataclasses.dataclass(frozen=True)
class PseudoLabeledSource(SplitSource):
    """Texts with the teacher's predictions as their annotations, in the format that the student's task reads."""

    texts: Sequence[str]
    data: "DistillationDataModule"

    def compute_fingerprint(self) -> str:
        """Include the student's code, which produces the rows and is not in the task's own cache keys."""
        data = self.data
        code_digest = compute_code_digest(frozenset(data.get_code_modules()))
        return compute_digest(code_digest, data.teacher.fingerprint, data.student.config.model_dump(), self.texts)

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        outputs = self.data.teacher_cache.iter_outputs([self.texts], self.name)
        for number, (text, output) in enumerate(zip(self.texts, outputs, strict=True), 1):
            if output.text:  # empty if the teacher's tokenizer produced no token
                yield Row(f"{self.name} row {number}", {"text": text} | self.data.student.annotate_output(output))


class DistillationDataModule(TaskDataModule):
    """Teacher-labeled passages, paired with any rows that have gold labels.

    Args:
        student: the module to train, which converts the teacher's outputs to its targets.
        annotation_type: the type of annotation that counts as gold labels for the student's task.
        load_teacher: called when the teacher is first needed.
        source, settings: as for the task's own DataModule.
    """

    target_column = "targets"

    def __init__(
        self,
        student: "DistillationModule",
        annotation_type: str | None,
        load_teacher: Callable[[], Teacher],
        distill: DistillSettings,
        source: Any,
        **settings: Any,
    ) -> None:
        self.task_data_class = student.task_module_class.data_class
        self.settings_class = self.task_data_class.settings_class  # type: ignore[misc]
        super().__init__(source, **settings)
        self.student, self._load_teacher, self.distill = student, load_teacher, distill
        self.annotation_type = annotation_type

    @functools.cached_property
    def teacher(self) -> Teacher:
        return self._load_teacher()

    @functools.cached_property
    def teacher_cache(self) -> TeacherCache:
        return TeacherCache(self.teacher, self.transfer_text.sample_passages())

    @functools.cached_property
    def extra_sources(self) -> dict[str, dict[str, SplitSource]]:
        """The splits of each source in `distill.texts` and `distill.compare`."""
        return {name: open_splits(name) for name in [*self.distill.texts, *self.distill.compare]}

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """The "train" fingerprint also covers the teacher, and everything that determines the transfer text."""
        by_split = {split: source.compute_fingerprint() for split, source in self.sources.items()}
        extras = [source.compute_fingerprint() for splits in self.extra_sources.values() for source in splits.values()]
        settings = self.distill.model_dump(exclude={*self.distill.loss_fields, "texts", "compare"})
        copies = [*self.distill.texts.values()]
        return by_split | {"train": compute_digest(by_split, extras, settings, copies, self.teacher.fingerprint)}

    @property
    def members(self) -> list[Self]:
        return [self]

    @property
    def corpora(self) -> list[Corpus]:
        return super().corpora + [CORPORA[name] for name in self.distill.texts if name in CORPORA]

    @classmethod
    def create_input_spec(cls, model: HasInputSpec) -> InputSpec:
        """Keep the whole config, from which the task's DataModule selects its own fields."""
        return InputSpec(model.config, model.tokenizer)

    def get_code_modules(self) -> set[str]:
        return super().get_code_modules() | {type(self.student).__module__}

    def read_records(self, source: SplitSource) -> Iterator[TextRecord]:
        return (TextRecord(source.name, text) for text in self._probe_source(source).iter_texts() if text.strip())

    def get_text(self, record: TextRecord) -> str:
        return record.text

    def iter_records(self, split: str) -> Iterator[Any]:
        """Iterate over the validation or test records, as the task's DataModule reads them."""
        data, split = self._get_evaluation_data(split)
        return data.iter_records(split)

    def get_sample(self, record: Any) -> tuple[Any, str]:
        return self._get_evaluation_data("validation")[0].get_sample(record)

    def iter_tokenizer_texts(self) -> Iterator[str]:
        return iter(self.transfer_text)

    def _probe_source(self, source: SplitSource) -> AnnotationProbe:
        return AnnotationProbe(source, self.settings.model_dump())

    @functools.cached_property
    def gold(self) -> Any:
        """The task's own DataModule over the rows that have gold labels, or None if there are none."""
        if not self.distill.gold:
            return None
        sources = {split: self.select_gold_rows(self._probe_source(source)) for split, source in self.sources.items()}
        settings = self.settings.model_dump() | {
            "batch_size": max(1, self.get_batch_size(0) // PASSAGES_PER_GOLD_ROW),
            "config": None,
            "validation_fraction": self.settings.validation_fraction * self.has_holdout,
        }
        return self.task_data_class(sources, **settings) if any(sources.values()) else None

    def warn_if_unlabeled(self) -> None:
        """Warn if no gold labels were found, since a column with a nonstandard name is ignored."""
        if self.annotation_type and self.distill.gold and not self.has_gold("train"):
            self.warn_once(
                f"Found no {self.annotation_type} in {self.get_split_name('train')}, so the student trains only on the "
                f"teacher's outputs. If it has some, set data.{self.annotation_type.removesuffix('s')}_column."
            )

    def select_gold_rows(self, probe: AnnotationProbe) -> SplitSource | None:
        return probe.select_annotated() if probe.annotation_type == self.annotation_type else None

    def has_gold(self, split: str) -> bool:
        return self.gold is not None and split in self.gold.splits

    @functools.cached_property
    def evaluation_texts(self) -> dict[str, list[str]]:
        """The texts of the validation and test splits."""
        texts_by_split = {}
        for split in self.splits[1:]:
            if self.has_gold(split):
                texts_by_split[split] = [*filter(str.strip, map(self.gold.get_text, self.gold.iter_records(split)))]
            else:
                texts = shuffle_texts(map(self.get_text, self.iter_source_records(split)), self.settings.seed)
                fraction = 1 if split in self.sources else self.settings.validation_fraction
                row_count = min(MAX_PSEUDO_LABELED_ROWS, math.ceil(fraction * len(texts)))
                texts_by_split[split] = [*itertools.islice(texts, row_count)]
        return texts_by_split

    def create_pseudo_labeled_data(self, name: str, texts: Sequence[str]) -> TaskDataModule:
        """Create the task's own DataModule, with the teacher's predictions for `texts` as its test split."""
        return self.task_data_class({"test": PseudoLabeledSource(name, texts, self)})

    def _get_evaluation_data(self, split: str) -> tuple[TaskDataModule, str]:
        """Return the task's DataModule and its split for `split`: with gold labels, or else with the teacher's."""
        if self.has_gold(split):
            return self.gold, split
        return self.create_pseudo_labeled_data(f"the {split} text", self.evaluation_texts[split]), "test"

    def get_split_name(self, split: str) -> str:
        is_pseudo_labeled = split != "train" and not self.has_gold(split)
        return super().get_split_name(split) + PSEUDO_LABEL_SUFFIX * is_pseudo_labeled

    def get_batch_size(self, row_count: int) -> int:
        return self.settings.batch_size or 64

    def create_loader(
        self, split: str, model: HasInputSpec, *, training: bool = False, **sharding: Any
    ) -> ShardedLoader:
        if split != "train":
            data, split = self._get_evaluation_data(split)
            return data.create_loader(split, model, **sharding)
        loader = super().create_loader(split, model, training=training, **sharding)
        if not self.has_gold("train") or not self.distill.gold_weight:
            return loader
        gold = self.gold.create_loader("train", model, training=True, rank=loader.rank, world_size=loader.world_size)
        return PairedLoader(
            **{field.name: getattr(loader, field.name) for field in dataclasses.fields(loader)}, gold=gold
        )

    def _index_held_out_texts(self) -> HeldOutIndex:
        records = (record for split in self.sources if split != "train" for record in self.iter_source_records(split))
        extra_texts = (
            AnnotationProbe(source, {}).iter_texts()
            for name, splits in self.extra_sources.items()
            for split, source in splits.items()
            if split != "train" or (len(splits) == 1 and name in self.distill.compare)
        )
        return HeldOutIndex(itertools.chain(map(self.get_text, records), *extra_texts, *self.evaluation_texts.values()))

    @functools.cached_property
    def transfer_text(self) -> TransferText:
        self.count_rows("train")  # raises if the split is empty
        sources: list[Iterable[str]] = [map(self.get_text, self.iter_source_records("train"))]
        for name in self.distill.texts:
            if "train" not in self.extra_sources[name]:
                raise RnnhubError(f"distill.texts: {name} has no train split.")
            sources.append(AnnotationProbe(self.extra_sources[name]["train"], {}).iter_texts())
        transfer_text = TransferText(sources, self._index_held_out_texts(), self.distill, self.settings.seed)
        if not any(transfer_text.originals):
            raise RnnhubError(f"{self.get_split_name('train')} has no text that is not also validation or test text.")
        return transfer_text

    def validate_training_data(self, model: HasInputSpec) -> None:
        """Report invalid gold rows and an unusable teacher, which would otherwise fail during or after labeling."""
        if self.has_gold("train"):
            self.gold.get_dataset("train", model)
        self.teacher_cache  # noqa: B018 (creating it runs the teacher on a sample)

    def get_dataset(self, split: str, model: HasInputSpec) -> MemmapDataset:
        """For "train", each rank of the attached Trainer labels one shard, and then one rank encodes all of them."""
        if split != "train":
            data, split = self._get_evaluation_data(split)
            return data.get_dataset(split, model)
        label_once = functools.cache(self._label_transfer_text)

        def write_dataset(directory: Path) -> None:
            outputs = (output for output in self.teacher_cache.iter_outputs(label_once(), "the text") if output.text)
            chunks = iter(lambda: list(itertools.islice(outputs, self.encoding_chunk_size)), [])
            examples = (example for chunk in chunks for example in self.encode_records(chunk, model))
            write_examples(directory, examples, {})

        key = ("distillation", model.tokenizer.to_json(), model.config.model_dump(include=model.config.inferred_fields))
        if not (get_cache_directory("data") / self.compute_cache_key("train", key, write_dataset)).is_dir():
            self.validate_training_data(model)
            label_once()  # outside the entry's lock, which only one rank can hold
        return MemmapDataset(self.get_cache_entry("train", key, write_dataset))

    def _label_transfer_text(self) -> list[TextStore]:
        """Label this rank's shard of the original and the augmented passages, and return all of the passages."""
        shard = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        self.teacher_cache.label_shard(self.transfer_text.originals, "the text", *shard)
        augmentations = self.transfer_text.build_augmentations(self.teacher_cache, self.student.find_entities)
        self.teacher_cache.label_shard(augmentations, "the augmented text", *shard)
        return [*self.transfer_text.originals, *augmentations]

    def encode_records(self, records: list[TeacherOutput], context: HasInputSpec) -> Iterator[Example]:
        """Encode each passage, and repeat some in lower or upper case with the targets of their original form."""
        tokenizer, texts = context.tokenizer, [output.text for output in records]
        yield from map(self.student.build_example, records, tokenizer.encode_with_offsets(texts))
        is_case_sensitive = len({*map(tuple, tokenizer.encode_batch(["the", "The"]))}) > 1
        copy_count = round(self.distill.recased_copies * len(records) * is_case_sensitive)
        recased = [text.lower() if index % 4 else text.upper() for index, text in enumerate(texts[:copy_count])]
        for output, encoding in zip(records, tokenizer.encode_with_offsets(recased), strict=False):
            if encoding.text != output.text and len(encoding.text) == len(output.text):
                yield self.student.build_example(output, encoding)

    def describe_data(self) -> str:
        names = [self.get_split_name("train"), *map(get_source_name, self.distill.texts)]
        counts = zip(names, self.transfer_text.copies, strict=True)
        return (
            f"{super().describe_data()} The teacher labeled these texts (number of copies in parentheses): "
            f"{', '.join(f'{name} ({copies:g})' for name, copies in counts)}. Copies after the first were randomly "
            "augmented. Passages that repeat a validation or test sentence of any source were excluded."
        )

    def get_public_settings(self) -> dict[str, Any]:
        """Return the `distill` settings without local paths."""
        texts = {get_source_name(name): copies for name, copies in self.distill.texts.items()}
        return self.distill.model_dump() | {"texts": texts, "compare": [*map(get_source_name, self.distill.compare)]}


def get_source_name(source: str) -> str:
    """Return a source's name for the model card, which must not show a local path."""
    return source if source in CORPORA or source in SAMPLES else get_public_name(source)
