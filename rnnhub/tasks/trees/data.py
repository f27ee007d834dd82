"""The trees DataModule: treebanks."""

import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rnnhub.data.columns import TEXT_COLUMNS, Row, find_column, find_matching_columns, get_cell, to_text
from rnnhub.data.corpora import CORPORA
from rnnhub.data.formats.bracketed_trees import compute_parent_indices
from rnnhub.data.labels import NO_LABEL
from rnnhub.data.loading.dataset import Example
from rnnhub.data.readers.trees import TREE_COLUMNS, ParsedSentence, TreebankSettings, read_trees
from rnnhub.data.split_source import SplitSource
from rnnhub.tasks.trees.preprocessing import compute_split_targets, match_label, tokenize_words
from rnnhub.training.preprocessing.encoding import InputSpec
from rnnhub.training.preprocessing.labeled import LabelContext, LabeledDataModule
from rnnhub.training.preprocessing.splits import DataSettings

# YAML reads the labels 0 and 1 as numbers.
LabelName = Annotated[str, BeforeValidator(lambda label: label if label is None else str(label))]


class TreeDataSettings(DataSettings, TreebankSettings):
    label_names: Literal["sst5", "sst2"] | dict[LabelName, LabelName | None] | None = Field(
        None,
        description="A mapping that renames labels, where null leaves a node unlabeled; "
        "or sst5 or sst2 for that corpus's names of 0 to 4.",
    )


class TreeDataModule(LabeledDataModule):
    settings_class, target_column = TreeDataSettings, "labels"

    def read_records(self, source: SplitSource) -> Iterator[ParsedSentence]:
        sentences, names = read_trees(source, self.settings), self.settings.label_names
        names = CORPORA[names].tree_classes if isinstance(names, str) else names
        return (sentence.map_labels(names) for sentence in sentences) if names else sentences

    def get_text(self, record: ParsedSentence) -> str:
        return " ".join(record.detokenized.words)

    def get_labels(self, record: ParsedSentence) -> Sequence[str]:
        return [node.label for node in record.nodes if node.label]

    def get_sample(self, record: ParsedSentence) -> tuple[str, str]:
        return record.detokenized.text, record.nodes[-1].label

    def encode_records(self, records: list[ParsedSentence], context: LabelContext) -> Iterator[Example]:
        """To evaluate prediction from raw text, an example also has its text and the offsets of its phrases."""
        tokens = tokenize_words(context.tokenizer, [record.detokenized.words for record in records])
        get_label_id = functools.cache(lambda label: context.labels[match_label(context.config.labels, label)])
        for (location, detokenized, nodes), (ids, sizes) in zip(records, tokens, strict=True):
            if not nodes[-1].label:
                context.record_warning("trees have no label at the root, so only their other nodes count", location)
            phrases = {detokenized.get_offsets(node) for node in nodes if 1 < node.end - node.start < len(sizes)}
            yield {
                "ids": ids,
                "sizes": sizes,
                "parents": compute_parent_indices(nodes),
                "labels": [get_label_id(node.label) if node.label else NO_LABEL for node in nodes],
                "splits": compute_split_targets(nodes),
                "text": list(map(ord, detokenized.text)),
                "phrases": [offset for phrase in sorted(phrases) for offset in phrase],
            }

    def is_cpu_column(self, column: str) -> bool:
        """The tree structures stay on the CPU, which schedules the levels."""
        return column not in ("ids", "labels", "splits", "weight")

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> str:
        """Return the row's bracketed tree, or else its text."""
        candidates = TREE_COLUMNS if find_matching_columns(row.cells, TREE_COLUMNS) else TEXT_COLUMNS
        column = find_column(row.cells, self.settings.tree_column, candidates, "data.tree_column", row.location)
        return to_text(get_cell(row, column), row.location)
