"""Validation of a span's offsets against the text that the span quotes."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from rnnhub.utils.errors import RnnhubError

_WHITESPACE = re.compile(r"\s|\\n")  # Label Studio escapes the line breaks in a quote


class QuotedSpan(NamedTuple):
    start: int
    end: int
    label: str
    quote: str | None  # the span's own "text" field


def align_spans(spans: Sequence[QuotedSpan], text: str, location: str) -> list[tuple[int, int, str]]:
    """Return each span's start, end and label, with offsets in code points of `text`.

    Browser-based tools may count UTF-16 code units, or a CRLF as one character. Such offsets are converted if every
    quote then matches. Otherwise a quote that differs from the text at its offsets is an error.
    """
    if (mismatch := _find_mismatch(spans, text)) is None:
        return [span[:3] for span in spans]
    for utf16, collapse_crlf in (True, False), (False, True), (True, True):
        converted = _convert_offsets(spans, text, utf16, collapse_crlf)
        if _find_mismatch(converted, text) is None:
            return [span[:3] for span in converted]
    raise RnnhubError(
        f"{location} has a span with the text {mismatch.quote!r:.40}, but its offsets {mismatch.start} to "
        f"{mismatch.end} select {text[mismatch.start : mismatch.end]!r:.40}. Offsets count characters from 0, and the "
        "end is exclusive. Check them, and data.text_column."
    )


def _find_mismatch(spans: Sequence[QuotedSpan], text: str) -> QuotedSpan | None:
    for span in spans:
        if span.quote and _WHITESPACE.sub("", span.quote) != _WHITESPACE.sub("", text[span.start : span.end]):
            return span
    return None


def _convert_offsets(spans: Sequence[QuotedSpan], text: str, utf16: bool, collapse_crlf: bool) -> list[QuotedSpan]:
    widths = (
        0 if collapse_crlf and text.startswith("\r\n", index) else 1 + (utf16 and ord(character) > 0xFFFF)
        for index, character in enumerate(text)
    )
    offsets = list(itertools.accumulate(widths, initial=0))  # of each code point, in the tool's units
    return [
        span._replace(start=bisect.bisect_left(offsets, span.start), end=bisect.bisect_left(offsets, span.end))
        for span in spans
    ]
