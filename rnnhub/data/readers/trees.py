"""The reader of bracketed trees, and the Stanford Sentiment Treebank as trees or as labeled texts."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from rnnhub.data.columns import (
    LABEL_COLUMNS,
    TEXT_COLUMNS,
    Row,
    find_column,
    find_matching_columns,
    get_cell,
    to_label,
    to_text,
    warn_once,
)
from rnnhub.data.corpora.splitting import normalize_for_matching
from rnnhub.data.formats.bracketed_trees import DetokenizedText, Node, check_length, detokenize_words, parse_tree
from rnnhub.data.formats.files import format_line_location, read_lines
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.split_source import FileSource, SplitSource, get_text_files
from rnnhub.utils.cache import compute_digest
from rnnhub.utils.errors import RnnhubError

TREE_COLUMNS = ("tree", "trees", "parse")


class TreebankSettings(TableSettings):
    """The columns of a table of bracketed trees."""

    tree_column: str | int | None = Field(None, description="The tree column; by default `tree`, `trees` or `parse`.")
    label_column: str | int | None = Field(
        None, description="A column with each root's label, which replaces all labels in the tree."
    )


class ParsedSentence(NamedTuple):
    location: str
    detokenized: DetokenizedText
    nodes: list[Node]

    @classmethod
    def parse(cls, location: str, text: str) -> "ParsedSentence":
        words, nodes = parse_tree(text, location)
        return cls(location, detokenize_words(words), nodes)

    def get_phrase(self, node: Node) -> str:
        return self.detokenized.text[slice(*self.detokenized.get_offsets(node))]

    def with_root_label(self, label: str) -> "ParsedSentence":
        """Return a copy with `label` at the root, and no other labels."""
        *others, root = self.nodes
        return self._replace(nodes=[*(node._replace(label="") for node in others), root._replace(label=label)])

    def map_labels(self, names: Mapping[str, str | None]) -> "ParsedSentence":
        """Return a copy with each label replaced by its value in `names`. None removes the label."""
        for label, *_ in self.nodes:
            if label and label not in names:
                raise RnnhubError(
                    f"{self.location} has the label {label!r:.40}, where {', '.join(names)} are expected."
                )
        return self._replace(nodes=[Node(names.get(node.label) or "", *node[1:]) for node in self.nodes])


def read_trees(source: SplitSource, settings: TreebankSettings) -> Iterator[ParsedSentence]:
    """Yield the trees in text files, or in a table's column."""
    if isinstance(source, SentimentTrees):
        return source.iter_sentences()
    if paths := get_text_files(source, settings, TreebankSettings):
        return (ParsedSentence.parse(*tree) for path in paths for tree in _iter_tree_strings(path, settings.encoding))
    return _read_table_trees(source, settings)


def _iter_tree_strings(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield each tree's location and text. Only indented lines continue a tree, which localizes a missing bracket."""
    location, text, depth = "", "", 0
    for line_number, line in read_lines(path, encoding):
        if not line.strip():
            continue
        if depth <= 0 or line.startswith("("):
            if text:
                yield location, text
            location, text, depth = format_line_location(path, line_number), "", 0
        text, depth = f"{text}\n{line}" if text else line, depth + line.count("(") - line.count(")")
        check_length(len(text), location)
    if text:
        yield location, text


def _read_table_trees(source: SplitSource, settings: TreebankSettings) -> Iterator[ParsedSentence]:
    rows = source.iter_rows(settings)
    if (first_row := next(rows, None)) is None:
        return
    # A table often has the plain text beside the trees.
    default_names = TREE_COLUMNS + (() if find_matching_columns(first_row.cells, TREE_COLUMNS) else TEXT_COLUMNS)
    column = find_column(first_row.cells, settings.tree_column, default_names, "data.tree_column", first_row.location)
    label_column = None
    if settings.label_column is not None:
        label_column = find_column(first_row.cells, settings.label_column, (), "data.label_column", first_row.location)
    elif ignored_columns := find_matching_columns(first_row.cells, LABEL_COLUMNS):
        warn_once(
            f"{source.name}: the labels are those in the trees. "
            f"For {ignored_columns[0]!r} instead, set data.label_column."
        )
    for row in itertools.chain([first_row], rows):
        sentence = ParsedSentence.parse(row.location, to_text(get_cell(row, column), row.location))
        if label_column is not None:
            sentence = sentence.with_root_label(to_label(get_cell(row, label_column), row.location))
        yield sentence


@dataclasses.dataclass(frozen=True)
class SentimentTrees(SplitSource):
    """A split of the treebank. The training split excludes every phrase that is a sentence in `held_out`."""

    trees: FileSource
    classes: Mapping[str, str | None]  # the class name for each node label; None excludes the node
    held_out: tuple[FileSource, ...] | None = None

    def compute_fingerprint(self) -> str:
        sources = self.trees, *(self.held_out or ())
        return compute_digest(self.classes, [source.compute_fingerprint() for source in sources])

    def iter_rows(self, settings: TableSettings) -> Iterator[Row]:
        """Yield whole sentences or, for training, every distinct phrase."""
        is_training, seen_phrases = self.held_out is not None, set()
        for sentence in self._iter_labeled_sentences():
            for node in sentence.nodes if is_training else sentence.nodes[-1:]:
                if node.label and not (is_training and sentence.get_phrase(node) in seen_phrases):
                    seen_phrases.add(text := sentence.get_phrase(node))
                    yield Row(sentence.location, {"text": text, "label": node.label})

    def iter_sentences(self) -> Iterator[ParsedSentence]:
        sentences = self._iter_labeled_sentences()
        if self.held_out is None:
            return (sentence for sentence in sentences if sentence.nodes[-1].label)
        return (sentence for sentence in sentences if _normalize_sentence(sentence) not in self._held_out_texts)

    @functools.cached_property
    def _held_out_texts(self) -> set[str]:
        sentences = (sentence for source in self.held_out or () for sentence in read_trees(source, TreebankSettings()))
        return set(map(_normalize_sentence, sentences))

    def _iter_labeled_sentences(self) -> Iterator[ParsedSentence]:
        """Yield the sentences with class names as labels, and no label on a phrase that is a held-out sentence."""
        for sentence in read_trees(self.trees, TreebankSettings()):
            sentence = sentence.map_labels(self.classes)
            words = [normalize_for_matching(word) for word in sentence.detokenized.words]
            for index, node in enumerate(sentence.nodes):
                if "".join(words[node.start : node.end]) in self._held_out_texts:
                    sentence.nodes[index] = node._replace(label="")
            yield sentence


def _normalize_sentence(sentence: ParsedSentence) -> str:
    return normalize_for_matching(sentence.detokenized.text)


def open_sentiment_splits(
    splits: Mapping[str, SplitSource], classes: Mapping[str, str | None]
) -> dict[str, SplitSource]:
    """Wrap the treebank's splits in `SentimentTrees`, which name its labels by `classes`."""
    files = {split: source for split, source in splits.items() if isinstance(source, FileSource)}
    held_out = tuple(source for split, source in files.items() if split != "train")
    return {
        split: SentimentTrees(source.name, source, classes, held_out if split == "train" else None)
        for split, source in files.items()
    }
