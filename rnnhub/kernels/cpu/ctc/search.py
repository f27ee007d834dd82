"""CTC prefix beam search (Hannun et al. 2014) and Viterbi alignment, called by `rnnhub.decoding.ctc`.

A hypothesis is a text, whose probability is summed over all alignments. A leading or repeated space emits nothing. Only
the last `horizon` symbols of a hypothesis can change: older ones are committed from the best hypothesis. This bounds
the memory, and keeps a long recording's beam from filling with variants of its first sentence.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from rnnhub.kernels.cpu.cache import import_source

NO_SYMBOL = -1
SYMBOL, START, END = range(3)  # the columns of a span: a symbol, its first frame and the frame after its last
HYPOTHESIS = np.dtype(
    [
        ("key", "u8"),  # a hash of the whole text
        ("parent_key", "u8"),  # a hash of the text without its last symbol
        ("log_p_blank", "f8"),  # the log-probability of the alignments that end in a blank
        ("log_p_symbol", "f8"),  # the same for those that end in the last symbol
        ("bonus", "f8"),  # the sum of word bonuses and completed hot-word bonuses
        ("lm_score", "f8"),  # the language model's weighted score
        ("lm_lookahead", "f8"),  # the penalty applied to `lm_score` before the word's end
        ("last", "i8"),
        ("length", "i8"),  # the number of uncommitted symbols
        ("match", "i8"),  # the state of the hot words' automaton
        ("row", "i8"),  # the hypothesis's row in `lm_scores`
        ("is_row_stale", "i8"),  # 1 if that row still belongs to the text without its last symbol
    ]
)

Hypothesis = Any  # a record of dtype HYPOTHESIS, whose fields Numba exposes as attributes

_ENTRY_TEMPLATE = """
from numba import njit
from {module} import {name}

@njit(cache=True, nogil=True, error_model="numpy")
def run(*arguments):
    return {name}(*arguments)
"""


class SearchOptions(NamedTuple):
    blank: int
    space: int  # or NO_SYMBOL, and then every symbol is a word
    width: int
    margin: float
    horizon: int  # the number of symbols of the best hypothesis that stay uncommitted
    word_bonus: float
    scores_words: bool  # whether the language model scores a word only at its end


class HotWordAutomaton(NamedTuple):
    """The Aho-Corasick automaton that matches hot words in a text."""

    columns: np.ndarray  # (symbols,): columns of `transitions`; symbols in no hot word share one
    transitions: np.ndarray  # (states, columns) -> the next state
    match_bonus: np.ndarray  # (states,): added permanently on entering the state
    partial_bonus: np.ndarray  # (states,): for a partial match, applied only while in the state


@functools.cache
def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `register_jitable` function, or load it from the cache. Called directly, it runs as plain Python."""
    return import_source(_ENTRY_TEMPLATE.format(module=function.__module__, name=function.__name__)).run


@register_jitable
def run_beam_search(
    log_probs: np.ndarray,
    first_frame: int,
    beam: np.ndarray,
    spans: np.ndarray,
    lm_scores: np.ndarray,
    options: SearchOptions,
    hot_words: HotWordAutomaton,
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Advance the beam until the frames end, or until a frame needs a language model score that is missing.

    Args:
        log_probs: (frames, symbols).
        beam: (hypotheses,) of dtype `HYPOTHESIS`, best first.
        spans: (hypotheses, 2 * horizon, 3), the uncommitted symbols.
        lm_scores: (rows, symbols), the score of each next symbol, or NaN if missing. Empty without a language model.

    Returns:
        The number of frames consumed, the new beam and spans, the committed spans, and the mask (hypotheses, symbols)
        of candidate extensions at the frame where the search stopped.
    """
    committed, count = np.empty((len(log_probs) + spans.shape[1], 3), np.int32), 0
    extensions, frame_count = np.zeros((0, 0), np.bool_), 0
    while frame_count < len(log_probs):
        extensions = _select_extensions(log_probs[frame_count], beam, options, hot_words)
        if len(lm_scores) and _has_missing_lm_scores(beam, extensions, lm_scores):
            break
        if options.scores_words:
            _apply_lm_lookahead(log_probs[frame_count], beam, extensions, lm_scores, options)
        beam, spans = _advance_beam(
            log_probs[frame_count], first_frame + frame_count, beam, spans, extensions, lm_scores, options, hot_words
        )
        commit_count = beam[0].length - options.horizon
        if commit_count > 0:
            _copy_spans(spans[0], committed[count:], commit_count)
            beam, count = _commit_prefix(beam, spans, committed[count : count + commit_count]), count + commit_count
        frame_count += 1
    return frame_count, beam, spans, committed[:count], extensions


@register_jitable
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high + math.log1p(math.exp(low - high)) if low > high - 40 else high


@register_jitable
def _compute_score(hypothesis: Hypothesis) -> float:
    return _log_add(hypothesis.log_p_blank, hypothesis.log_p_symbol) + hypothesis.bonus + hypothesis.lm_score


@register_jitable
def _copy_spans(source: np.ndarray, target: np.ndarray, count: int) -> None:
    flat_source, flat_target = source.ravel(), target.ravel()
    for index in range(3 * count):
        flat_target[index] = flat_source[index]


@register_jitable
def _select_extensions(
    frame: np.ndarray, beam: np.ndarray, options: SearchOptions, hot_words: HotWordAutomaton
) -> np.ndarray:
    """Return the mask (hypotheses, symbols) of extensions within the beam margin, before language model scores."""
    extensions = np.zeros((len(beam), len(frame)), np.bool_)
    max_log_prob = -math.inf
    for value in frame:
        max_log_prob = max(max_log_prob, value)
    threshold = _compute_score(beam[0]) + max_log_prob - options.margin
    for index in range(len(beam)):
        hypothesis = beam[index]
        if hypothesis.length < 2 * options.horizon:
            min_log_prob = threshold - _compute_score(hypothesis) - hot_words.partial_bonus[hypothesis.match]
            for symbol in range(len(frame)):
                extensions[index, symbol] = frame[symbol] >= min_log_prob
            extensions[index, options.blank] = False
            if hypothesis.last == options.space != NO_SYMBOL:
                extensions[index, options.space] = False
    return extensions


@register_jitable
def _has_missing_lm_scores(beam: np.ndarray, extensions: np.ndarray, lm_scores: np.ndarray) -> bool:
    for index in range(len(beam)):
        for symbol in range(extensions.shape[1]):
            if extensions[index, symbol] and (
                beam[index].is_row_stale or math.isnan(lm_scores[beam[index].row, symbol])
            ):
                return True
    return False


@register_jitable
def _apply_lm_lookahead(
    frame: np.ndarray, beam: np.ndarray, extensions: np.ndarray, lm_scores: np.ndarray, options: SearchOptions
) -> None:
    """Where the most probable symbol ends a word, apply that word's penalty to hypotheses that continue it too.

    Otherwise a hypothesis could defer the penalty indefinitely.
    """
    best_symbol = 0
    for symbol in range(len(frame)):
        best_symbol = symbol if frame[symbol] > frame[best_symbol] else best_symbol
    for index in range(len(beam)):
        hypothesis = beam[index]
        if options.space in (NO_SYMBOL, best_symbol) and extensions[index, best_symbol]:
            penalty = max(-lm_scores[hypothesis.row, best_symbol] - hypothesis.lm_lookahead, 0.0)
            hypothesis.lm_score, hypothesis.lm_lookahead = (
                hypothesis.lm_score - penalty,
                hypothesis.lm_lookahead + penalty,
            )


@register_jitable
def _update_prefixes(
    frame: np.ndarray, beam: np.ndarray, totals: np.ndarray, extensions: np.ndarray, options: SearchOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Advance each hypothesis by one frame without changing its text.

    An extension that equals an existing hypothesis is merged into it, and cleared in `extensions`.

    Returns:
        The updated beam, and the index of the hypothesis whose timing each takes: its parent, if that contributed most
            of its probability.
    """
    updated, timing_sources = beam.copy(), np.empty(len(beam), np.int64)
    for index in range(len(beam)):
        hypothesis, last, timing_sources[index] = updated[index], beam[index].last, index
        hypothesis.log_p_blank = totals[index] + frame[options.blank]
        if last == NO_SYMBOL:
            continue
        hypothesis.log_p_symbol = (totals[index] if last == options.space else hypothesis.log_p_symbol) + frame[last]
        for parent in range(len(beam)):
            if beam[parent].key == hypothesis.parent_key:
                parent_log_prob = (beam[parent].log_p_blank if beam[parent].last == last else totals[parent]) + frame[
                    last
                ]
                if parent_log_prob > _log_add(hypothesis.log_p_blank, hypothesis.log_p_symbol):
                    timing_sources[index] = parent
                hypothesis.log_p_symbol = _log_add(hypothesis.log_p_symbol, parent_log_prob)
                extensions[parent, last] = False
                break
    return updated, timing_sources


@register_jitable
def _extend_prefix(
    hypothesis: Hypothesis,
    total: float,
    symbol: int,
    frame: np.ndarray,
    lm_scores: np.ndarray,
    options: SearchOptions,
    hot_words: HotWordAutomaton,
) -> None:
    """Append `symbol` to `hypothesis` in place."""
    key = (hypothesis.key + np.uint64(symbol + 1)) * np.uint64(0x9E3779B97F4A7C15)
    hypothesis.parent_key, hypothesis.key = hypothesis.key, key ^ (key >> np.uint64(32))
    hypothesis.log_p_symbol = (hypothesis.log_p_blank if symbol == hypothesis.last else total) + frame[symbol]
    hypothesis.log_p_blank = -math.inf
    hypothesis.match = hot_words.transitions[hypothesis.match, hot_words.columns[symbol]]
    hypothesis.bonus += hot_words.match_bonus[hypothesis.match]
    if options.space in (NO_SYMBOL, hypothesis.last):
        hypothesis.bonus += options.word_bonus
    if options.space in (NO_SYMBOL, symbol):
        hypothesis.lm_score, hypothesis.lm_lookahead = hypothesis.lm_score + hypothesis.lm_lookahead, 0.0
    if len(lm_scores):
        hypothesis.lm_score += lm_scores[hypothesis.row, symbol]
    hypothesis.last, hypothesis.length, hypothesis.is_row_stale = symbol, hypothesis.length + 1, 1


@register_jitable
def _advance_beam(
    frame: np.ndarray,
    time: int,
    beam: np.ndarray,
    spans: np.ndarray,
    extensions: np.ndarray,
    lm_scores: np.ndarray,
    options: SearchOptions,
    hot_words: HotWordAutomaton,
) -> tuple[np.ndarray, np.ndarray]:
    totals, size = np.empty(len(beam)), len(beam)
    for index in range(len(beam)):
        totals[index] = _log_add(beam[index].log_p_blank, beam[index].log_p_symbol)
    updated, timing_sources = _update_prefixes(frame, beam, totals, extensions, options)
    for is_extension in extensions.ravel():
        size += is_extension
    candidates, sources, size = np.empty(size, HYPOTHESIS), np.empty(size, np.int64), len(beam)
    for index in range(len(beam)):
        candidates[index], sources[index] = updated[index], timing_sources[index]
        for symbol in range(len(frame)):
            if extensions[index, symbol]:
                candidates[size], sources[size] = beam[index], index
                _extend_prefix(candidates[size], totals[index], symbol, frame, lm_scores, options, hot_words)
                size += 1

    selected = _prune_candidates(candidates, options, hot_words)
    new_beam, new_spans = np.empty(len(selected), HYPOTHESIS), np.empty((len(selected), spans.shape[1], 3), np.int32)
    for position in range(len(selected)):
        new_beam[position], source = candidates[selected[position]], sources[selected[position]]
        hypothesis, last_index = new_beam[position], new_beam[position].length - 1
        _copy_spans(spans[source], new_spans[position], beam[source].length)
        is_new = hypothesis.length > beam[source].length
        if is_new:
            new_spans[position, last_index, SYMBOL], new_spans[position, last_index, START] = hypothesis.last, time
        if is_new or (last_index >= 0 and hypothesis.log_p_symbol > hypothesis.log_p_blank):
            new_spans[position, last_index, END] = time + 1
    return new_beam, new_spans


@register_jitable
def _prune_candidates(candidates: np.ndarray, options: SearchOptions, hot_words: HotWordAutomaton) -> np.ndarray:
    """Return the indices of the candidates to keep.

    The first is the best without partial hot-word bonuses, so that matches that later fail cannot displace it.
    """
    scores, best = np.empty(len(candidates)), 0
    for index in range(len(candidates)):
        scores[index] = _compute_score(candidates[index])
        best = index if scores[index] > scores[best] else best
    threshold, scores[best] = scores[best] - options.margin, math.inf
    selected, count = np.empty(options.width + 1, np.int64), 0
    for index in range(len(candidates)):
        scores[index] += hot_words.partial_bonus[candidates[index].match]
        if scores[index] >= threshold:
            position = count
            while position and scores[selected[position - 1]] < scores[index]:
                selected[position], position = selected[position - 1], position - 1
            selected[position], count = index, min(count + 1, options.width)
    return selected[:count]


@register_jitable
def _commit_prefix(beam: np.ndarray, spans: np.ndarray, committed: np.ndarray) -> np.ndarray:
    """Keep the hypotheses that start with the symbols of `committed`, and remove those from their spans, in place."""
    count = 0
    for index in range(len(beam)):
        has_prefix = beam[index].length >= len(committed)
        for position in range(len(committed)):
            has_prefix = has_prefix and spans[index, position, SYMBOL] == committed[position, SYMBOL]
        if has_prefix:
            beam[count] = beam[index]
            beam[count].length -= len(committed)
            _copy_spans(spans[index][len(committed) :], spans[count], beam[count].length)
            count += 1
    return beam[:count]


@register_jitable
def run_viterbi(log_probs: np.ndarray, labels: np.ndarray, skips: np.ndarray, scores: np.ndarray) -> None:
    """Fill the ring buffer `scores` (rows, 2 + states): row t + 1 holds each state's best score after frame t.

    Args:
        labels: (states,), the symbol of each state.
        skips: (states,), 0 where a state is reachable from two states before it, and otherwise -inf.
    """
    for time in range(len(log_probs)):
        frame, previous, current = log_probs[time], scores[time % len(scores)], scores[(time + 1) % len(scores)]
        for state in range(len(labels)):
            best = max(previous[state + 2], previous[state + 1], previous[state] + skips[state])
            current[state + 2] = best + frame[labels[state]]
