"""The tagging DataModule: tagged sentences and annotated texts, as spans over the tokenizer's words."""

import bisect
import collections
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from rnnhub.data.columns import (
    TEXT_COLUMNS,
    TOKEN_COLUMNS,
    UNLABELED,
    Row,
    find_column,
    find_matching_columns,
    get_cell,
    normalize_label,
    parse_list,
    to_text,
)
from rnnhub.data.formats.conll import TaggedWords
from rnnhub.data.labels import LabelIndex
from rnnhub.data.loading.dataset import Example
from rnnhub.data.readers.tagging import SpannedText, TaggedTextSettings, read_tagged_texts
from rnnhub.data.split_source import SplitSource
from rnnhub.tasks.tagging.augment import (
    AugmentSettings,
    generate_punctuated_copies,
    generate_swapped_copies,
    generate_text_variants,
)
from rnnhub.tasks.tagging.preprocessing import get_inner_scheme, list_tags
from rnnhub.tasks.tagging.segments import Segment, split_segments
from rnnhub.tasks.tagging.spans import Offsets, slice_spans, split_spans, to_character_spans, to_word_spans
from rnnhub.text.schemes import OUTSIDE, InvalidTagError, Scheme, Span, infer_corpus_scheme, to_spans, to_tags
from rnnhub.text.sentences import join_words, strip_span
from rnnhub.training.preprocessing.encoding import InputSpec
from rnnhub.training.preprocessing.labeled import LabelContext, LabeledTextDataModule, LabelStatistics
from rnnhub.training.preprocessing.splits import DataSettings
from rnnhub.utils.errors import RnnhubError

Record = TaggedWords | SpannedText


class _AugmentedText(SpannedText):
    """A record that augmentation generated."""


class TaggingDataSettings(DataSettings, TaggedTextSettings, AugmentSettings):
    pass


class TaggingContext(LabelContext):
    def __init__(self, spec: InputSpec, data_scheme: Scheme) -> None:
        super().__init__(spec)
        self.data_scheme, self.tags, self.intents = data_scheme, list_tags(spec.config), LabelIndex(spec.config.intents)


class TaggingDataModule(LabeledTextDataModule):
    settings_class, target_column = TaggingDataSettings, "tags"
    config_fields = ("labels", "intents", "scheme", "split_lines")

    def read_records(self, source: SplitSource) -> Iterator[Record]:
        settings = self.settings
        if self.corpus and not settings.overlapping_spans and source is self.sources.get("train"):
            settings = settings.replace(overlapping_spans="longest")  # smp2019 has nested slots
        return read_tagged_texts(source, settings)

    def deserialize_record(self, fields: list[Any]) -> Record:
        location, content, annotation, intent = fields
        if isinstance(content, str):
            return SpannedText(location, content, [*map(tuple, annotation)], intent)
        return TaggedWords(*fields)

    def get_text(self, record: Record) -> str:
        return record.text if isinstance(record, SpannedText) else join_words(record.words)[0]

    def get_labels(self, record: Record) -> Sequence[str]:
        return [f"B-{label}" for *_, label in record.spans] if isinstance(record, SpannedText) else record.tags

    def is_unlabeled(self, record: Record) -> bool:
        return set(self.get_labels(record)) == {UNLABELED}  # a text without spans is annotated

    def count_intents(self, split: str) -> dict[str, int]:
        return self.collect_statistics("intents", lambda record: [record.intent] if record.intent else [], split).counts

    def get_stratum(self, record: Record, counts: dict[str, int]) -> str:
        return f"{normalize_label(record.intent or '')} {super().get_stratum(record, counts)}"

    def iter_augmented_records(self) -> Iterator[Record]:
        if not any(getattr(self.settings, name) for name in AugmentSettings.model_fields):
            return iter(())
        scheme, settings = infer_tag_scheme(self.get_label_statistics("train")), self.settings
        copies = itertools.chain.from_iterable(
            augment(
                (_to_spanned_text(record, scheme) for record in self.iter_records("train")), settings, settings.seed
            )
            for augment in (generate_text_variants, generate_swapped_copies, generate_punctuated_copies)
        )
        return map(_AugmentedText._make, copies)

    def create_context(self, spec: InputSpec, split: str | None) -> TaggingContext:
        """A single batch has too few tags to infer a scheme from, so it is read in the model's."""
        if split is None or spec.config.scheme == "plain":
            return TaggingContext(spec, spec.config.scheme)
        return TaggingContext(spec, infer_tag_scheme(self.get_label_statistics(split)))

    def get_pipeline_input(self, row: Row, spec: InputSpec) -> str:
        """Return the row's text, or else its words joined as a text."""
        requested = self.settings.token_column
        if requested is None and (
            find_matching_columns(row.cells, TEXT_COLUMNS) or not find_matching_columns(row.cells, TOKEN_COLUMNS)
        ):
            return super().get_pipeline_input(row, spec)
        column = find_column(row.cells, requested, TOKEN_COLUMNS, "data.token_column", row.location)
        words = parse_list(get_cell(row, column))
        return join_words([*map(str, words)])[0] if isinstance(words, list | tuple) else to_text(words, row.location)

    def encode_records(self, records: list[Record], context: TaggingContext) -> Iterator[Example]:
        """Besides the inputs and tags, an example has what evaluation needs: the data's words and gold spans."""
        labels, scheme, inner_scheme = context.labels, context.data_scheme, get_inner_scheme(context.config)
        tag_to_id = {tag: tag_id for tag_id, tag in enumerate(context.tags)}
        texts = ((self.get_text(record), isinstance(record, SpannedText)) for record in records)
        segments = itertools.chain.from_iterable(split_segments(context, texts))
        muted_context = copy.copy(context)  # only the user's own rows are counted in warnings
        muted_context.warning_counts, muted_context.first_locations = collections.Counter(), {}
        for index, text_segments in itertools.groupby(segments, lambda segment: segment.text_index):
            record, words = records[index], None
            warning_context = muted_context if isinstance(record, _AugmentedText) else context
            if isinstance(record, SpannedText):
                gold = [Span(*strip_span(record.text, start, end), label) for start, end, label in record.spans]
            else:
                words, gold = join_words(record.words)[1], to_spans(record.tags, scheme)
                if scheme != "IO" and to_tags(gold, len(words), scheme) != record.tags:
                    message = f"sentences had tags that are not strict {scheme}, and were read leniently"
                    context.warning_counts[message] += 1
            gold = [Span(start, end, labels.labels[labels[label]]) for start, end, label in gold]
            fallback_id = tag_to_id.get(OUTSIDE, 0)  # for labels that the model lacks; only the loss sees it
            intent = _encode_intent(record, warning_context)
            for segment_index, segment in enumerate(text_segments):
                tokens, units = segment.words, segment.words.get_word_offsets()
                segment_words: Offsets = units
                if words is None:
                    segment_gold, spans = _align_spans(segment, units, gold, warning_context)
                else:
                    segment_words, segment_gold, spans = _align_words(segment, units, words, gold)
                tags = to_tags(split_spans(spans, segment.line_starts), len(units), inner_scheme)
                example: dict[str, Sequence[int]] = {
                    "ids": tokens.ids,
                    "bounds": tokens.bounds,
                    "tags": [tag_to_id.get(tag, fallback_id) for tag in tags],
                    "units": [offset for unit in units for offset in unit],
                    "words": [offset for word in segment_words for offset in word],
                    "gold": [value for start, end, label in segment_gold for value in (start, end, labels[label])],
                    "intent": intent,
                    "is_continuation": [segment_index > 0],
                }
                if context.config.intents:
                    line_starts = set(segment.line_starts)
                    example["is_line_start"] = [word_index in line_starts for word_index in range(len(units))]
                yield example


def infer_tag_scheme(statistics: LabelStatistics) -> Scheme:
    try:
        return infer_corpus_scheme(statistics.counts)
    except InvalidTagError as error:
        raise RnnhubError(f"{statistics.first_locations[error.tag]}: {error}") from None


def _to_spanned_text(record: Record, scheme: Scheme) -> SpannedText:
    if isinstance(record, SpannedText):
        return record
    text, words = join_words(record.words)
    spans = to_character_spans(to_spans(record.tags, scheme), words)
    return SpannedText(record.location, text, [*spans], record.intent)


def _encode_intent(record: Record, context: TaggingContext) -> list[int]:
    """Return the id of the record's intent, or nothing if the record or the model has no intents."""
    intent_count = len(context.config.intents)
    if bool(record.intent) != bool(intent_count):
        reason = "had no intent" if intent_count else "had an intent, but the model has none"
        context.record_warning(f"rows {reason}, so only their slots count", record.location)
    if not record.intent or not intent_count:
        return []
    if context.intents[record.intent] >= intent_count:
        context.record_warning("rows had an intent that the model lacks, and are scored as errors", record.location)
    return [context.intents[record.intent]]


def _align_spans(
    segment: Segment, units: Offsets, gold: list[Span], context: LabelContext
) -> tuple[list[Span], list[Span]]:
    """Convert character spans to the segment's spans to evaluate and to learn, both over the tokenizer's words.

    A span that continues into the next segment is learned in parts. It is evaluated here, with an unmatchable end.
    """
    size = len(segment.words.text)
    shifted = slice_spans(gold, segment.start, segment.start + size)
    spans = to_word_spans(shifted, units)
    contained = [span for span in shifted if span.start >= 0 and span.end <= size]
    scored = to_word_spans(contained, units)
    if cut_count := len(contained) - len(set(contained) & set(to_character_spans(scored, units))):
        context.warning_counts["spans cut a token, and were moved to whole tokens"] += cut_count
    if lost_count := len(contained) - len(scored):
        context.warning_counts["spans had no token of their own, and were left out"] += lost_count
    scored += [Span(len(units), len(units) + 1, label) for start, end, label in shifted if start >= 0 and end > size]
    if crossing_count := sum(
        end > len(units) or len(split_spans([Span(start, end, label)], segment.line_starts)) > 1
        for start, end, label in scored
    ):
        message = "spans cross a line break or a tab, and count as errors (see model.split_lines)"
        context.warning_counts[message] += crossing_count
    return scored, spans


def _align_words(
    segment: Segment, units: Offsets, words: Offsets, gold: list[Span]
) -> tuple[Offsets, list[Span], list[Span]]:
    """Return the segment's `words`, its spans over them to evaluate, and its spans over the tokenizer's to learn."""
    end = segment.start + len(segment.words.text)
    start_index = bisect.bisect_left(words, segment.start, key=lambda word: word[0])
    is_last = not words or end == words[-1][1]
    end_index = len(words) if is_last else bisect.bisect_left(words, end, key=lambda word: word[0])
    segment_words = [(start - segment.start, stop - segment.start) for start, stop in words[start_index:end_index]]
    shifted = slice_spans(gold, start_index, end_index) if segment_words else []
    clipped = [Span(max(start, 0), min(stop, len(segment_words)), label) for start, stop, label in shifted]
    scored = [span for span in shifted if span.start >= 0]
    return segment_words, scored, to_word_spans(to_character_spans(clipped, segment_words), units)
