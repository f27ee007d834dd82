"""The sentence-by-sentence translation pipeline, in the format of transformers' translation pipeline."""

import collections
import functools
import heapq
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from pydantic import Field

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.decoding.beam import Hypothesis
from rnnhub.tasks.base.options import BeamSearchOptions
from rnnhub.tasks.base.pipeline import Pipeline, Record, join_columns, wrap_single_result
from rnnhub.tasks.translation.model import TranslationModel
from rnnhub.text.chunks import group_by_length
from rnnhub.text.languages import get_language_code
from rnnhub.text.layout import LineSegment, join_wrapped_line, restore_line_wraps, segment_line, split_lines
from rnnhub.text.sentences import has_words, join_sentences, split_long_sentence
from rnnhub.utils.errors import RnnhubError

Line = tuple[str, str, list[LineSegment]]  # the preceding whitespace, the source text and its segments


class TranslationOptions(BeamSearchOptions):
    num_return_sequences: int | None = Field(
        None, ge=1, description="Return a list of up to this many distinct translations per text, with scores."
    )
    output_attentions: bool = Field(False, description="Add attentions: {source, target, weights} for each sentence.")
    max_length: int | None = Field(None, ge=1, description="The same as max_new_tokens, which takes precedence.")
    src_lang: str | None = Field(None, description="The source language, which must be the model's.")
    tgt_lang: str | None = Field(None, description="The target language, which must be the model's.")
    do_sample: Literal[False] = Field(False, description="Must be false: translation uses beam search.")


class Candidate(NamedTuple):
    """One translation of a sentence, or of several lines."""

    text: str
    score: float  # summed over the sentences
    attentions: tuple[Record, ...] = ()
    sentence_count: int = 1


class TranslationPipeline(Pipeline[TranslationOptions]):
    model: TranslationModel
    options_class = TranslationOptions

    def check_options(self, options: TranslationOptions) -> None:
        config = self.model.config
        if (options.num_return_sequences or 1) > (num_beams := options.num_beams or config.num_beams):
            raise RnnhubError(f"num_return_sequences cannot be more than num_beams, which is {num_beams}.")
        if options.output_attentions and config.attention == "none":
            raise RnnhubError("output_attentions requires a model with attention, but this one has attention=none.")
        for key, actual in {"src_lang": config.source_language, "tgt_lang": config.target_language}.items():
            requested = getattr(options, key)
            if requested and actual and len({get_language_code(name) or name for name in (requested, actual)}) > 1:
                raise RnnhubError(f"{key} is {requested!r}, but this model's is {actual!r}. A model has one direction.")

    def predict(self, inputs: str | Iterable[str], options: TranslationOptions) -> Any:
        """Return `[{"translation_text"}]` for one text, and one such dict for each of several.

        With `num_return_sequences`, each text gives a list of dicts by descending "score".
        """
        return wrap_single_result(self._map_inputs(functools.partial(self._translate_texts, options=options), inputs))

    def format_columns(self, result: Record | list[Record]) -> Record:
        return result if isinstance(result, dict) else join_columns(result)

    def _translate_texts(self, texts: list[str], options: TranslationOptions) -> list[Any]:
        """Translate lines in groups of bounded length, and keep only the best candidates of each group."""
        count = options.num_return_sequences or 1
        passages: list[list[list[Candidate]]] = [[] for _ in texts]  # by text, by group, by rank
        indexed_lines = ((index, gap, line) for index, text in enumerate(texts) for gap, line in split_lines(text))
        for group in group_by_length(indexed_lines, lambda item: len(item[2])):
            documents: dict[int, list[Line]] = collections.defaultdict(list)
            for index, gap, line in group:
                documents[index].append((gap, line, list(self._segment_line(line))))
            sources = [
                [segment.sentence for *_, segments in lines for segment in segments if segment.sentence]
                for lines in documents.values()
            ]
            candidates = self._translate_sentences(list(dict.fromkeys(itertools.chain(*sources))), options)
            for (index, lines), sentences in zip(documents.items(), sources, strict=True):
                best = _find_best_combinations([candidates[sentence] for sentence in sentences], count)
                passages[index].append([_merge_candidates(choice, _render_lines(choice, lines)) for choice in best])
        results = [
            [_build_result(choice, options) for choice in _find_best_combinations(groups, count)] for groups in passages
        ]
        return results if options.num_return_sequences else [ranked[0] for ranked in results]

    def _segment_line(self, line: str) -> Iterator[LineSegment]:
        """Split `line` into sentences of at most `model.max_length` tokens."""
        model, language = self.model, get_language_code(self.model.config.target_language)

        def is_short_enough(part: str) -> bool:
            return len(model.tokenizer.encode_sentences([part])[0]) <= model.config.max_length

        for before, sentence, after in segment_line(join_wrapped_line(line), language):
            *parts, last = split_long_sentence(model.normalize_source(sentence), is_short_enough)
            for part in parts:
                yield LineSegment(before, part)
                before = ""
            yield LineSegment(before, last, after)

    def _translate_sentences(self, sentences: list[str], options: TranslationOptions) -> dict[str, list[Candidate]]:
        """Return each sentence's candidates. A part of a long sentence that has no letter or digit is copied."""
        with_words = list(filter(has_words, sentences))
        sources = self.model.tokenizer.encode_sentences(with_words)
        sizes = [len(ids) * (options.num_beams or self.model.config.num_beams) for ids in sources]
        candidates = self._run_sorted_batches(functools.partial(self._search_batch, options=options), sources, sizes)
        copies = {sentence: [Candidate(sentence, 0.0)] for sentence in sentences}
        return copies | dict(zip(with_words, candidates, strict=True))

    def _search_batch(self, sources: list[list[int]], options: TranslationOptions) -> list[list[Candidate]]:
        max_tokens, results = options.max_new_tokens or options.max_length or sys.maxsize, []
        beams = self.model.search(sources, options.build_search_config(self.model.config), max_tokens)
        for source, hypotheses in zip(sources, beams, strict=True):
            distinct: dict[str, Candidate] = {}  # different token sequences may decode to the same text
            for hypothesis in hypotheses:
                if len(distinct) == (options.num_return_sequences or 1):
                    break
                text = self.model.decode_hypothesis(hypothesis)
                attentions = (self._compute_attention(source, hypothesis),) if options.output_attentions else ()
                distinct.setdefault(text, Candidate(text, hypothesis.score, attentions))
            results.append(list(distinct.values()))
        return results

    def _compute_attention(self, source: list[int], hypothesis: Hypothesis) -> Record:
        tokenizer = self.model.tokenizer
        target = [*hypothesis.tokens, tokenizer.newline]
        (ids, lengths), (targets, target_lengths) = pad_sequences([source]), pad_sequences([target])
        weights = self.model.compute_attention(ids.to(self.device), lengths, targets.to(self.device), target_lengths)
        source_tokens, target_tokens = (list(tokenizer.decode_pieces(side)) for side in (source, target))
        return {"source": source_tokens, "target": target_tokens, "weights": weights[0].tolist()}


def _find_best_combinations(choices: list[list[Candidate]], count: int) -> list[list[Candidate]]:
    """Return the `count` selections of one candidate per sentence with the highest total scores."""
    best: list[tuple[float, dict[int, Candidate]]] = [(0.0, {})]  # the score deficit, and the non-best choices by index
    for index, (first, *others) in enumerate(choices):
        variants = [(deficit + first.score - c.score, swaps | {index: c}) for deficit, swaps in best for c in others]
        best = heapq.nsmallest(count, best + variants, key=lambda combination: combination[0])
    return [[swaps.get(index, candidates[0]) for index, candidates in enumerate(choices)] for _, swaps in best]


def _render_lines(candidates: list[Candidate], lines: list[Line]) -> str:
    """Substitute `candidates` for the sentences of `lines`, and keep their layout."""
    texts = (candidate.text for candidate in candidates)
    return "".join(
        gap + restore_line_wraps(join_sentences(s.before + (s.sentence and next(texts)) + s.after for s in parts), line)
        for gap, line, parts in lines
    )


def _merge_candidates(candidates: list[Candidate], text: str) -> Candidate:
    attentions = tuple(attention for candidate in candidates for attention in candidate.attentions)
    return Candidate(text, sum(c.score for c in candidates), attentions, sum(c.sentence_count for c in candidates))


def _build_result(passages: list[Candidate], options: TranslationOptions) -> Record:
    merged = _merge_candidates(passages, "".join(passage.text for passage in passages))
    result: Record = {"translation_text": merged.text}
    if options.num_return_sequences:
        result["score"] = merged.score / max(1, merged.sentence_count)
    if options.output_attentions:
        result["attentions"] = list(merged.attentions)
    return result
