"""Prefix beam search over one recording. The kernel consumes frames until it needs new language model scores."""

import numpy as np

from rnnhub.decoding.ctc.alphabet import Alphabet, LogProbs
from rnnhub.decoding.ctc.contexts import ContextCache, LanguageModel
from rnnhub.decoding.ctc.fusion import Fusion, Prefix
from rnnhub.decoding.ctc.transcript import Transcript, TranscriptBuilder
from rnnhub.kernels.cpu.ctc.search import HYPOTHESIS, HotWordAutomaton, SearchOptions, compile_kernel, run_beam_search

MAX_FRAMES_PER_CALL = 512  # the kernel allocates buffers for all the frames that it receives


class FusionState:
    """The language model's state for a beam: a prefix and weighted symbol scores for each hypothesis's `row`."""

    def __init__(self, model: LanguageModel, fusion: Fusion, weight: float, alphabet: Alphabet) -> None:
        self.cache, self.fusion, self.weight, self.space = ContextCache(model), fusion, weight, alphabet.space
        self.prefixes = [Prefix(self.cache.start)]
        self.scores = np.full((1, len(alphabet)), np.nan)  # NaN: not computed yet

    def update_scores(self, beam: np.ndarray, requested: np.ndarray) -> None:
        """Assign each hypothesis its own row, and compute the scores in the mask `requested`, (hypotheses, symbols)."""
        self.prefixes, self.scores = self._get_prefixes(beam), self.scores[beam["row"]]
        self.scores[beam["is_row_stale"] == 1] = np.nan
        beam["row"], beam["is_row_stale"] = np.arange(len(beam)), 0
        rows = np.flatnonzero((requested & np.isnan(self.scores)).any(1))
        prefixes, needs_space = [self.prefixes[row] for row in rows], requested[rows, self.space].tolist()
        self.scores[rows] = self.weight * self.fusion.score_symbols(self.cache, prefixes, needs_space)

    def compute_final_scores(self, beam: np.ndarray) -> np.ndarray:
        """Return the weighted log-probability of each hypothesis as a complete line, (hypotheses,)."""
        prefixes = self.fusion.complete_prefixes(self.cache, self._get_prefixes(beam))
        self.cache.evaluate_contexts(prefix.context for prefix in prefixes)
        newline = self.cache.start.token
        return self.weight * np.array([each.log_prob + float(each.context.log_probs[newline]) for each in prefixes])

    def _get_prefixes(self, beam: np.ndarray) -> list[Prefix]:
        columns = (beam[name].tolist() for name in ("row", "last", "is_row_stale"))
        return [
            self.fusion.extend_prefix(self.cache, self.prefixes[row], symbol) if is_stale else self.prefixes[row]
            for row, symbol, is_stale in zip(*columns, strict=True)
        ]


class BeamStream:
    """A `CtcStream` for prefix beam search."""

    def __init__(
        self, alphabet: Alphabet, options: SearchOptions, hot_words: HotWordAutomaton, fusion: FusionState | None
    ) -> None:
        self.alphabet, self.options, self.hot_words, self.fusion = alphabet, options, hot_words, fusion
        self.builder, self.frame_count = TranscriptBuilder(alphabet), 0
        self.spans = np.zeros((1, 2 * options.horizon, 3), np.int32)
        self.beam = np.zeros(1, HYPOTHESIS)
        self.beam["key"], self.beam["log_p_symbol"], self.beam["last"] = 1, -np.inf, alphabet.space
        if alphabet.separator:
            self.beam["match"] = self._advance_by_space(self.beam["match"])

    def feed(self, log_probs: LogProbs) -> None:
        frames = self.alphabet.validate_log_probs(log_probs)
        while len(frames):
            chunk, lm_scores = frames[:MAX_FRAMES_PER_CALL], self.fusion.scores if self.fusion else np.empty((0, 0))
            consumed, self.beam, self.spans, final_spans, requested = compile_kernel(run_beam_search)(
                chunk, self.frame_count, self.beam, self.spans, lm_scores, self.options, self.hot_words
            )
            self.builder.append_spans(final_spans.tolist())
            self.frame_count, frames = self.frame_count + consumed, frames[consumed:]
            if self.fusion and consumed < len(chunk):
                self.fusion.update_scores(self.beam, requested)

    def partial(self) -> Transcript:
        return self._build_transcript(0)

    def finish(self) -> Transcript:
        beam, keys = self.beam, self.beam["key"]
        scores = np.logaddexp(beam["log_p_blank"], beam["log_p_symbol"]) + beam["bonus"]
        if self.fusion:
            scores += self.fusion.compute_final_scores(beam)
        if self.alphabet.separator:
            # The end of input completes a word like a space, so hypotheses that differ by a final space are merged.
            ends_in_space = beam["last"] == self.alphabet.space
            scores += np.where(ends_in_space, 0, self.hot_words.match_bonus[self._advance_by_space(beam["match"])])
            keys = np.where(ends_in_space, beam["parent_key"], keys)
        text_ids = np.unique(keys, return_inverse=True)[1]
        text_scores = np.full(len(beam), -np.inf)
        np.logaddexp.at(text_scores, text_ids, scores)
        best_index = np.where(text_ids == text_scores.argmax(), scores, -np.inf).argmax()
        return self._build_transcript(int(best_index), float(text_scores.max()))

    def _advance_by_space(self, states: np.ndarray) -> np.ndarray:
        return self.hot_words.transitions[states, self.hot_words.columns[self.alphabet.space]]

    def _build_transcript(self, index: int, score: float | None = None) -> Transcript:
        return self.builder.build_transcript(self.spans[index, : self.beam["length"][index]].tolist(), score)
