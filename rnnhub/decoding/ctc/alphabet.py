"""A CTC model's output symbols, and validation of texts and log-probabilities against them."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rnnhub.kernels.cpu.ctc.search import NO_SYMBOL
from rnnhub.utils.errors import RnnhubError

LogProbs = Tensor | np.ndarray  # (frames, symbols)
MIN_LOG_PROB = -1e4  # replaces log(0), so that scores stay finite and comparable
MAX_LOG_PROB = 1e-2  # above 0, to tolerate rounding


class Alphabet:
    """One character for each model output except the blank. If there is no space, each character is a word."""

    def __init__(self, symbols: Sequence[str], blank: int = 0) -> None:
        if not 0 <= blank < len(symbols):
            raise RnnhubError(f"The blank index {blank} is outside the alphabet of {len(symbols)} symbols.")
        self.symbols = ["" if index == blank else symbol for index, symbol in enumerate(symbols)]
        self.symbol_to_id: dict[str, int] = {}
        for index, symbol in enumerate(symbols):
            if index != blank and (len(symbol) != 1 or self.symbol_to_id.setdefault(symbol, index) != index):
                raise RnnhubError(f"An alphabet takes single characters, each once; got {symbol!r} at index {index}.")
        self.blank, self.space = blank, self.symbol_to_id.get(" ", NO_SYMBOL)
        self.separator = "" if self.space == NO_SYMBOL else " "

    def __len__(self) -> int:
        return len(self.symbols)

    def encode(self, text: str, name: str) -> list[int]:
        """Return the ids of `text`, with whitespace collapsed and case adapted. `name` identifies it in errors."""
        ids = []
        for character in self.separator.join(unicodedata.normalize("NFC", text).split()):
            cases = [case for case in (character, character.lower(), character.upper()) if case in self.symbol_to_id]
            if not cases:
                characters = "".join(self.symbols)
                hint = f" Spell it out using {characters!r}." if len(characters) <= 100 else ""
                raise RnnhubError(f"{name} has {character!r}, which the model cannot write.{hint}")
            ids.append(self.symbol_to_id[cases[0]])
        return ids

    def validate_log_probs(self, log_probs: LogProbs) -> np.ndarray:
        """Return `log_probs` as a contiguous, finite float32 array, (frames, symbols)."""
        frames = np.asarray(log_probs.detach().float().cpu() if isinstance(log_probs, Tensor) else log_probs, "f4")
        if frames.ndim != 2 or frames.shape[1] != len(self):
            raise RnnhubError(f"Log-probabilities must have the shape (frames, {len(self)}); got {frames.shape}.")
        if not (maximum := frames.max(initial=0)) <= MAX_LOG_PROB:
            raise RnnhubError(f"Log-probabilities must be 0 or less, as from log_softmax; got {maximum:g}.")
        return np.maximum(frames, MIN_LOG_PROB, order="C")
