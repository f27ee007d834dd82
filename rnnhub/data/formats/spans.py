"""Labeled character spans, in the structures that annotation tools export."""

import bisect
import re
from collections.abc import Iterator
from typing import Any, Literal

from rnnhub.data.columns import find_matching_columns, normalize_column_name, to_label, to_text
from rnnhub.data.formats.span_offsets import QuotedSpan, align_spans
from rnnhub.text.sentences import CJK_CHARACTER
from rnnhub.utils.errors import RnnhubError

Span = tuple[int, int, str]
OverlapPolicy = Literal["longest", "shortest"] | None  # which overlapping span to keep; None raises

_FIELD_NAMES = (
    ("start", "start_offset", "startoffset", "start_char", "begin"),
    ("end", "end_offset", "endoffset", "end_char"),
    ("label", "labels", "entity_group", "entity", "type", "tag", "slot"),
)
_INSIDE_NUMBER = re.compile(r"(?<=\d)[.,:]\d|(?<=\d[.,:])\d")


def to_list(value: Any) -> list[Any]:
    """Wrap `value` in a list, unless it is one."""
    return value if isinstance(value, list) else [value]


def read_spans(
    annotation: list[Any] | dict[str, Any], text: str, location: str, overlap_policy: OverlapPolicy = None
) -> list[Span]:
    """Parse a row's span annotation.

    Args:
        annotation: A list of spans, a mapping with one list per field, or a mapping from slot names to values.
        text: The text that the offsets refer to.
        location: The row's file and line, for error messages.
        overlap_policy: Which of two overlapping spans to keep. None makes an overlap an error.

    Returns:
        Disjoint (start, end, label) spans within `text`, sorted by offset.
    """
    if isinstance(annotation, dict):
        annotation = _list_spans(annotation, text, location)
    parsed = [span for item in annotation for span in _parse_spans(item, location)]
    spans = align_spans(parsed, text, location)
    for start, end, _ in spans:
        if not 0 <= start < end <= len(text):
            raise RnnhubError(
                f"{location} has a span from {start} to {end}, which is empty or outside its text of "
                f"{len(text)} characters. Offsets count characters from 0, and the end is exclusive."
            )
    return _resolve_overlaps(list(dict.fromkeys(spans)), overlap_policy, location)


def _resolve_overlaps(spans: list[Span], policy: OverlapPolicy, location: str) -> list[Span]:
    """Return the spans that `policy` keeps, sorted by offset. Of two with equal lengths, keep the first listed."""
    if policy:
        spans = sorted(spans, key=lambda span: span[1] - span[0], reverse=policy == "longest")
    selected: list[Span] = []
    for span in spans:
        index = bisect.bisect(selected, span)
        overlapping = [other for other in selected[max(0, index - 1) : index + 1] if _is_overlapping(span, other)]
        if not overlapping:
            selected.insert(index, span)
        elif not policy:
            raise RnnhubError(
                f"{location} has the spans {overlapping[0]} and {span}, which overlap, but a word takes one tag. "
                "Set data.overlapping_spans to longest or shortest to keep one."
            )
    return selected


def _is_overlapping(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def _list_spans(annotation: dict[str, Any], text: str, location: str) -> list[Any]:
    values = list(annotation.values())
    if isinstance(annotation.get("entities"), list):  # spaCy's format
        return annotation["entities"]
    has_offsets = all(find_matching_columns(annotation, keys) for keys in _FIELD_NAMES[:2])
    if has_offsets and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):  # columnar
        return [dict(zip(annotation, fields, strict=True)) for fields in zip(*values, strict=True)]
    slots = [(label, to_text(value, location).strip()) for label in annotation for value in to_list(annotation[label])]
    return _locate_slots([(label, value) for label, value in slots if value], text, location)


def _locate_slots(slots: list[tuple[str, str]], text: str, location: str) -> list[Span]:
    """Find each value's first unclaimed occurrence. Long values are located first, as they may contain short ones."""
    spans, unclaimed_text = [], text
    for label, value in sorted(slots, key=lambda slot: -len(slot[1])):
        if value not in text:
            raise RnnhubError(f"{location} has the slot {label!r}, but {value!r:.40} is not in its text.")
        # A value without an unclaimed occurrence overlaps another slot, which `read_spans` resolves.
        searched_text = unclaimed_text if value in unclaimed_text else text
        occurrences = [match.span() for match in re.finditer(re.escape(value), searched_text)]
        start, end = min(occurrences, key=lambda offsets: sum(_is_inside_word(text, boundary) for boundary in offsets))
        spans.append((start, end, label))
        unclaimed_text = unclaimed_text[:start] + "\0" * len(value) + unclaimed_text[end:]
    return spans


def _is_inside_word(text: str, offset: int) -> bool:
    """Return whether `offset` splits a word or a number, as before the 2 in "12" or "1.2". Never true in Chinese."""
    neighbors = text[max(0, offset - 1) : offset + 1]
    is_inside = len(neighbors) == 2 and neighbors.isalnum() and not CJK_CHARACTER.search(neighbors)
    return is_inside or bool(_INSIDE_NUMBER.match(text, offset))


def _parse_spans(item: Any, location: str) -> Iterator[QuotedSpan]:
    """Yield one span for each label of `item`, since Label Studio stores a list of labels."""
    fields, quote = item, None
    if isinstance(item, dict):
        normalized = {normalize_column_name(key): value for key, value in item.items()}
        fields = [next((normalized[key] for key in keys if key in normalized), None) for keys in _FIELD_NAMES]
        quote = to_text(normalized.get("text"), location) or None
    match fields:
        case [start, end, label]:
            offsets = [to_label(offset, location) for offset in (start, end)]
            labels = [to_label(name, location) for name in to_list(label) or [label]]
            if all(labels) and all(offset.removeprefix("-").isdecimal() and len(offset) < 20 for offset in offsets):
                return (QuotedSpan(int(offsets[0]), int(offsets[1]), label_name, quote) for label_name in labels)
    raise RnnhubError(f"{location} has the span {item!r:.80}, where a start, an end and a label are expected.")
