"""Forced alignment: the most probable CTC path for a known transcript.

The states are the transcript's symbols, interleaved with blanks. To bound memory, the forward pass stores their scores
only every `CHECKPOINT_INTERVAL` frames, and backtracking recomputes each interval for the states that it can reach.
"""

import numpy as np

from rnnhub.decoding.ctc.alphabet import Alphabet, LogProbs
from rnnhub.decoding.ctc.transcript import Transcript, TranscriptBuilder, find_runs
from rnnhub.kernels.cpu.ctc.search import compile_kernel, run_viterbi
from rnnhub.utils.errors import RnnhubError

CHECKPOINT_INTERVAL = 1024  # frames
MAX_TRELLIS_SIZE = 2 * 10**10  # frames * characters: two hours at 25 frames per second, with 310 MB of scores


def align_transcript(log_probs: LogProbs, text: str, alphabet: Alphabet) -> Transcript:
    """Find the frames of each word of `text`.

    Args:
        log_probs: (frames, symbols), the CTC model's output for one recording.
        text: the recording's transcript.
        alphabet: the model's symbols.

    Returns:
        The aligned words, with the path's log-probability as the score.
    """
    symbols = np.array(alphabet.encode(text, "The transcript"), np.uint32)
    frames, is_repeat = alphabet.validate_log_probs(log_probs), symbols[1:] == symbols[:-1]
    if len(frames) < (min_frames := len(symbols) + is_repeat.sum()):
        raise RnnhubError(
            f"The recording is too short for its transcript: {len(symbols):,} characters need {min_frames:,} frames, "
            f"and it has {len(frames):,}."
        )
    if len(frames) * len(symbols) > MAX_TRELLIS_SIZE:
        raise RnnhubError(
            f"{len(frames):,} frames times {len(symbols):,} characters exceeds the limit of {MAX_TRELLIS_SIZE:,} for "
            "one alignment. Split the recording and its transcript into parts."
        )
    labels = np.full(2 * len(symbols) + 1, alphabet.blank, np.uint32)
    skip_scores = np.full(len(labels), -np.inf)  # 0 where a state can be entered by skipping the preceding blank
    labels[1::2], skip_scores[3::2] = symbols, np.where(is_repeat, -np.inf, 0)
    states, score = _find_best_path(frames, labels, skip_scores)
    builder = TranscriptBuilder(alphabet)
    builder.append_spans(find_runs(labels[states].astype(np.int64)))
    return builder.build_transcript(score=score)


def _find_best_path(frames: np.ndarray, labels: np.ndarray, skip_scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each frame's state, (frames,), and the path's score."""
    starts = range(0, len(frames), CHECKPOINT_INTERVAL)
    checkpoints = [np.where(np.arange(len(labels)) == 0, 0, -np.inf)]
    for start in starts:
        chunk = frames[start : start + CHECKPOINT_INTERVAL]
        scores = _compute_scores(chunk, labels, skip_scores, checkpoints[-1], row_count=2)
        checkpoints.append(scores[len(chunk) % 2, 2:].copy())
    state = len(labels) - 1 - int(checkpoints[-1][:-3:-1].argmax())  # the last blank or the last symbol
    states, score = np.empty(len(frames), np.int64), float(checkpoints.pop()[state])
    for start in reversed(starts):
        chunk = frames[start : start + CHECKPOINT_INTERVAL]
        band = slice(max(state - 2 * len(chunk), 0), state + 1)
        scores = _compute_scores(chunk, labels[band], skip_scores[band], checkpoints.pop()[band], len(chunk) + 1)
        for time in reversed(range(len(chunk))):
            states[start + time] = state
            skip_score, advance_score, stay_score = scores[time, state - band.start :][:3].tolist()
            candidates = [stay_score, advance_score, skip_score + skip_scores[state]]
            state -= candidates.index(max(candidates))
    return states, score


def _compute_scores(
    frames: np.ndarray, labels: np.ndarray, skip_scores: np.ndarray, initial_scores: np.ndarray, row_count: int
) -> np.ndarray:
    """Return the ring buffer of Viterbi scores, (row_count, 2 + states), with two columns of padding."""
    scores = np.full((row_count, 2 + len(labels)), -np.inf)
    scores[0, 2:] = initial_scores
    compile_kernel(run_viterbi)(frames, labels, skip_scores, scores)
    return scores
