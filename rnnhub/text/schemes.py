"""Tag schemes: encodings of labeled spans as one tag per token."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

Scheme = Literal["BIO", "BIOES", "BILOU", "BMES", "IO", "plain"]
OUTSIDE = "O"

# The prefixes of a span's first, inner and last token, and of a span of one token. "IO" is read without prefixes
# (PER PER O), and written as BIO, which can separate adjacent spans.
_PREFIXES: dict[Scheme, str] = {"BIO": "BIIB", "BIOES": "BIES", "BILOU": "BILU", "BMES": "BMES", "IO": "BIIB"}
_AS_BIOES = str.maketrans("MLU", "IES")
_PREFIXED = re.compile(r"([BIESMLUbiesmlu])(?:[-_](.+))?", re.DOTALL)


class Span(NamedTuple):
    """A labeled token range; `end` is exclusive."""

    start: int
    end: int
    label: str


class InvalidTagError(RnnhubError):
    """A tag that is invalid in the scheme of the other tags."""

    def __init__(self, tag: str, scheme: Scheme) -> None:
        super().__init__(tag, scheme)  # as `args`, they survive pickling between processes
        self.tag, self.scheme = tag, scheme

    def __str__(self) -> str:
        return f"The tag {self.tag!r} does not fit the {self.scheme} scheme that the other tags follow."


def detect_scheme(tags: Iterable[str]) -> Scheme:
    """Return the scheme of a set of tags. I- tags alone and IOB1 count as BIO; tags without prefixes are "plain".

    Raises:
        InvalidTagError: if only some of the tags follow the scheme.
    """
    names = sorted(set(tags) - {OUTSIDE, OUTSIDE.lower()})
    parts = {name: (match[1].upper(), match[2] or "") for name in names if (match := _PREFIXED.fullmatch(name))}
    labeled = {name: part for name, part in parts.items() if part[1]}
    unlabeled = {name: part for name, part in parts.items() if not part[1]}
    prefixed = max(labeled, unlabeled, key=len)
    if names and not _encodes_spans(prefixed, other_count=len(names) - len(prefixed)):
        return "plain"

    def find_invalid_tags(scheme: Scheme) -> list[str]:
        return [name for name in names if name not in prefixed or prefixed[name][0] not in _PREFIXES[scheme]]

    # B, E and S alone fit two schemes: without labels they indicate word segmentation, which uses BMES.
    candidates: list[Scheme] = ["BIO", "BIOES", "BMES", "BILOU"] if labeled else ["BIO", "BMES", "BIOES", "BILOU"]
    scheme = min(candidates, key=lambda candidate: len(find_invalid_tags(candidate)))
    if find_invalid_tags(scheme):
        raise InvalidTagError(find_invalid_tags(scheme)[0], scheme)
    return scheme


def infer_corpus_scheme(tag_counts: Mapping[str, int]) -> Scheme:
    """Return `detect_scheme`'s result, or "IO" for tags without prefixes among which O means outside.

    In some part-of-speech sets O is a pronoun. It is then one of several one-character tags, and not the most frequent.
    """
    scheme = detect_scheme(tag_counts)
    if scheme != "plain" or OUTSIDE not in tag_counts:
        return scheme
    is_most_frequent = tag_counts[OUTSIDE] == max(tag_counts.values())
    return "IO" if is_most_frequent or sum(len(tag) == 1 for tag in tag_counts) == 1 else "plain"


@functools.lru_cache(maxsize=4096)
def is_span_tag(tag: str) -> bool:
    """Return whether `tag` is O, or has a prefix such as B-."""
    return detect_scheme([tag.strip()]) != "plain"


def _encodes_spans(prefixed: dict[str, tuple[str, str]], other_count: int) -> bool:
    """Return whether the prefixes encode spans. Part-of-speech sets have similar tags, such as M, u and S-TPC."""
    parts = set(prefixed.values())
    if any(label and prefix == "B" and not parts.isdisjoint((p, label) for p in "IMEL") for prefix, label in parts):
        return True
    if any(re.match("[BIESMLU]-", name) for name in prefixed):
        return len(prefixed) >= other_count
    return len(prefixed) > other_count and any(prefix in "BI" for prefix, _ in parts)


@functools.lru_cache(maxsize=4096)
def parse_tag(tag: str, scheme: Scheme) -> tuple[str, str]:
    """Return the tag's role in its span, as a letter of BIOES, and its label."""
    if scheme == "plain":
        return "S", tag
    if tag.upper() == OUTSIDE:
        return OUTSIDE, ""
    if scheme == "IO":
        return "I", tag
    if not (match := _PREFIXED.fullmatch(tag)):
        raise InvalidTagError(tag, scheme)
    return match[1].upper().translate(_AS_BIOES), match[2] or ""


def _get_span_tags(label: str, scheme: Scheme) -> list[str]:
    """Return the tags of a span's first, inner and last token, and of a span of one token."""
    if scheme == "plain":
        return [label] * 4
    if scheme not in _PREFIXES:
        raise make_unknown_name_error("tag scheme", scheme, [*_PREFIXES, "plain"])
    return [f"{prefix}-{label}" if label else prefix for prefix in _PREFIXES[scheme]]


def to_spans(tags: Sequence[str], scheme: Scheme) -> list[Span]:
    """Decode tags as conlleval and seqeval do: a tag that cannot continue the open span starts a new one.

    Args:
        tags: one tag per token; the sequence need not be valid.
        scheme: the scheme of `tags`.

    Returns:
        Disjoint spans, in order.
    """
    spans = []
    start, open_label = 0, None
    outside = None if scheme == "plain" else OUTSIDE
    for position, tag in enumerate(tags):
        if tag == outside and open_label is None:  # fast path for the most frequent case
            continue
        role, label = parse_tag(tag, scheme)
        if open_label is not None and (role not in "IE" or label != open_label):
            spans.append(Span(start, position, open_label))
            open_label = None
        if open_label is None and role != OUTSIDE:
            start, open_label = position, label
        if role in "ES":
            spans.append(Span(start, position + 1, label))
            open_label = None
    if open_label is not None:
        spans.append(Span(start, len(tags), open_label))
    return spans


def to_tags(spans: Iterable[Span], length: int, scheme: Scheme) -> list[str]:
    """Encode spans as tags.

    Args:
        spans: clipped to `length`. Of two that overlap, the earlier one is kept, or else the longer.
        length: the number of tokens.
        scheme: the scheme of the result.

    Returns:
        A valid sequence of `length` tags.
    """
    tags = [OUTSIDE] * length
    previous_end = 0
    for start, end, label in sorted(spans, key=lambda span: (span[0], -span[1])):
        start, end = max(start, 0), min(end, length)
        if previous_end <= start < end:
            first, inner, last, single = _get_span_tags(label, scheme)
            tags[start:end] = [single] if end - start == 1 else [first, *[inner] * (end - start - 2), last]
            previous_end = end
    return tags


def build_tag_set(labels: Iterable[str], scheme: Scheme) -> list[str]:
    """Return all tags for spans with `labels`: "O", then each label's tags in sorted label order.

    Plain tags cover every token, so they include an "O" only if it is one of the labels.
    """
    tags = [tag for label in sorted(set(labels)) for tag in _get_span_tags(label, scheme)]
    return list(dict.fromkeys([OUTSIDE, *tags] if scheme != "plain" or OUTSIDE in tags else tags))


def get_allowed_transitions(tags: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return masks of the valid first tags (tags,), transitions (from, to) and last tags (tags,).

    If the set has no B- tag for a label, its other tags may open a span; likewise for E- and closing.
    """
    scheme = detect_scheme(tags)
    parts = [parse_tag(tag, scheme) for tag in tags]
    part_set = set(parts)
    can_open = [role not in "IE" or ("B", label) not in part_set for role, label in parts]
    can_close = [role not in "BI" or ("E", label) not in part_set for role, label in parts]
    label_ids = np.unique([label for _, label in parts], return_inverse=True)[1]
    can_continue = np.outer([role in "BI" for role, _ in parts], [role in "IE" for role, _ in parts])
    transitions = np.outer(can_close, can_open) | (can_continue & (label_ids[:, None] == label_ids))
    return np.array(can_open), transitions, np.array(can_close)
