"""Greedy decoding: each frame's most probable symbol, with repeats merged and blanks removed."""

from rnnhub.decoding.ctc.alphabet import Alphabet, LogProbs
from rnnhub.decoding.ctc.transcript import Transcript, TranscriptBuilder, find_runs


class GreedyStream:
    """A `CtcStream` for greedy decoding."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet, self.builder = alphabet, TranscriptBuilder(alphabet)
        self.last_run = [alphabet.blank, 0, 0]  # the next chunk may continue it

    def feed(self, log_probs: LogProbs) -> None:
        symbol, start, frame_count = self.last_run
        if spans := find_runs(self.alphabet.validate_log_probs(log_probs).argmax(1), frame_count):
            if spans[0][0] == symbol:
                spans[0][1] = start
            else:
                spans.insert(0, self.last_run)
            self.last_run = spans.pop()
            self.builder.append_spans(spans)

    def partial(self) -> Transcript:
        return self.builder.build_transcript([self.last_run])

    finish = partial
