"""Chunking of long texts and grouping of short ones, to bound the memory of each processing step."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")

MAX_CHUNK_CHARACTERS = 2**16
MAX_GROUP_CHARACTERS = 2**17  # per tokenizer call, which takes hundreds of bytes per token
# No token spans these boundaries, so chunking does not change the tokens.
_TOKEN_BOUNDARIES = [re.compile(r"\S(?=[ \n])"), re.compile(r"\w(?=[!,.;?，。、])")]


def split_chunks(
    text: str, max_characters: int = MAX_CHUNK_CHARACTERS, boundaries: Sequence[re.Pattern[str]] = _TOKEN_BOUNDARIES
) -> Iterator[str]:
    """Yield one or more chunks that concatenate to `text`.

    Args:
        boundaries: in order of preference. A chunk ends after the first match past half of `max_characters`, or at
            `max_characters` if there is none.
    """
    start = 0
    while len(text) > (limit := start + max_characters):
        matches = (pattern.search(text, start + max_characters // 2, limit) for pattern in boundaries)
        end = next((match.end() for match in matches if match), limit)
        yield text[start:end]
        start = end
    yield text[start:]


def group_by_length(items: Iterable[_Item], get_length: Callable[[_Item], int]) -> Iterator[list[_Item]]:
    """Group consecutive items, ending a group once its total length reaches `MAX_GROUP_CHARACTERS`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        if (total := total + get_length(item) + 1) >= MAX_GROUP_CHARACTERS:  # empty items take memory too
            yield group
            group, total = [], 0
    if group:
        yield group
