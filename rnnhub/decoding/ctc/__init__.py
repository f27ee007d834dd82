"""CTC decoding: greedy search, prefix beam search and forced alignment."""

from rnnhub.decoding.ctc.alignment import align_transcript
from rnnhub.decoding.ctc.alphabet import Alphabet
from rnnhub.decoding.ctc.decoder import CtcConfig, CtcDecoder, CtcStream
from rnnhub.decoding.ctc.transcript import Transcript, Word

__all__ = ["Alphabet", "CtcConfig", "CtcDecoder", "CtcStream", "Transcript", "Word", "align_transcript"]
