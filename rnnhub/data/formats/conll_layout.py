"""Inference of a CoNLL file's word and tag columns from all of its sentences."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from rnnhub.data.columns import to_label
from rnnhub.text.schemes import OUTSIDE, is_span_tag
from rnnhub.utils.errors import RnnhubError

_MAX_DISTINCT_TAGS = 20_000  # bounds memory: a column with more values contains words


class ColumnLayout:
    """Statistics of each column's values.

    Args:
        sentences: Each sentence's lines, as lists of `width` fields.
        width: The column count.
        location: The file's first line, for error messages.
    """

    def __init__(self, sentences: Iterable[Sequence[list[str]]], width: int, location: str) -> None:
        self.location = location
        self.value_counts = [collections.Counter[str]() for _ in range(width)]
        self.is_numeric = [True] * width
        self.is_index = [True] * width  # a word's or a sentence's number: it rises by 0 or 1 within each sentence
        for sentence in sentences:
            for index, values in enumerate(zip(*sentence, strict=True)):
                if len(self.value_counts[index]) < _MAX_DISTINCT_TAGS:
                    self.value_counts[index].update(values)
                if self.is_numeric[index]:
                    self._update_numbering(index, [to_label(value, location) for value in values])

    def _update_numbering(self, index: int, values: list[str]) -> None:
        self.is_numeric[index] = all(value.isdecimal() and len(value) < 20 for value in values)
        steps = (int(second) - int(first) for first, second in itertools.pairwise(values))
        self.is_index[index] &= self.is_numeric[index] and set(steps) <= {0, 1}

    def choose_tag_column(self, word_index: int | None) -> int:
        """Return the last column, or the first of two if only it has span tags. Raise if any other has span tags."""
        last_index = len(self.value_counts) - 1
        tagged_indices = [index for index in range(last_index) if index != word_index and self._has_span_tags(index)]
        last_has_span_tags = any(map(is_span_tag, self.value_counts[last_index]))
        if last_has_span_tags:  # in CoNLL-2003, phrase chunks precede the entities
            tagged_indices = [index for index in tagged_indices if not self._has_chunk_tags(index)]
        if not tagged_indices or (last_index == 1 and self._has_span_tags(last_index)):
            return last_index
        if last_index == 1:
            return 0
        index = tagged_indices[0]
        raise RnnhubError(
            f"{self.location} has tags such as {self._get_example(index)!r:.40} in column {index}, and "
            f"{self._get_example(last_index)!r:.40} in the last. Set data.tag_column to {index} or to -1."
        )

    def choose_word_column(self) -> int:
        """Return the first column after those that number the words or the sentences."""
        index = next((index for index, is_index in enumerate(self.is_index[:-1]) if not is_index), 0)
        if self.is_numeric[index]:
            raise RnnhubError(
                f"{self.location} has only numbers in column {index}. Set data.token_column to the words' column."
            )
        return index

    def _has_span_tags(self, index: int) -> bool:
        """Return whether the column marks entities: most values are O or prefixed tags, and not all are O."""
        counts = self.value_counts[index]
        tag_count = sum(count for value, count in counts.items() if is_span_tag(value))
        has_entities = any(value.strip() != OUTSIDE for value in counts)
        return has_entities and 2 * tag_count > counts.total()

    def _has_chunk_tags(self, index: int) -> bool:
        return any(value.endswith(("-NP", "-VP", "-NC", "-VC")) for value in self.value_counts[index])

    def _get_example(self, index: int) -> str:
        return next((value for value in self.value_counts[index] if value != OUTSIDE), OUTSIDE)
