"""The CTC decoder, for complete recordings and for streams."""

from typing import Annotated, Protocol

from pydantic import Field

from rnnhub.decoding.ctc.alphabet import Alphabet, LogProbs
from rnnhub.decoding.ctc.beam import BeamStream, FusionState
from rnnhub.decoding.ctc.contexts import LanguageModel
from rnnhub.decoding.ctc.fusion import WordEndFusion, create_fusion
from rnnhub.decoding.ctc.greedy import GreedyStream
from rnnhub.decoding.ctc.hot_words import build_hot_word_automaton
from rnnhub.decoding.ctc.transcript import Transcript
from rnnhub.kernels.cpu.ctc.search import SearchOptions
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.settings import Settings

DEFAULT_NUM_BEAMS = 16
MAX_PENDING_SYMBOLS = 32  # the search can revise this many final symbols, plus the length of the longest hot word


class CtcConfig(Settings):
    num_beams: Annotated[int, Field(ge=1, le=1024)] | None = Field(
        None,
        description=f"Beam width; null is {DEFAULT_NUM_BEAMS} with a language model or hot words, else 1 (greedy).",
    )
    beam_margin: float = Field(10.0, ge=1, le=1000, description="Prune hypotheses this many nats below the best.")
    lm_weight: float = Field(0.5, ge=0, le=100, description="Weight of the language model's log-probability.")
    word_bonus: float = Field(1.0, ge=-100, le=100, description="Nats per word, to offset the language model's cost.")
    hot_words: tuple[Annotated[str, Field(max_length=200)], ...] = Field((), description="Words or phrases to boost.")
    hot_word_boost: float = Field(1.0, ge=0, le=100, description="Nats added per letter of a hot word.")


class CtcStream(Protocol):
    """Incremental decoding of one recording. The result is independent of how the frames are chunked."""

    def feed(self, log_probs: LogProbs) -> None:
        """Consume the next zero or more frames, (frames, symbols)."""

    def partial(self) -> Transcript:
        """Return the best transcript so far. Later frames may change its last words."""

    def finish(self) -> Transcript:
        """Return the best transcript, assuming that the recording ends here."""


class CtcDecoder:
    """A stateless, thread-safe CTC decoder.

    Beam search maximizes a text's CTC log-probability, plus `lm_weight` times its language model log-probability as a
    line, `word_bonus` per word, and `hot_word_boost` per letter of each hot word.

    Args:
        alphabet: the acoustic model's symbols.
        config: the search options; greedy decoding by default.
        language_model: an optional model for shallow fusion.
    """

    def __init__(
        self, alphabet: Alphabet, config: CtcConfig | None = None, language_model: LanguageModel | None = None
    ) -> None:
        config = config or CtcConfig()
        needs_beam_search = language_model is not None or bool(config.hot_words)
        if needs_beam_search and config.num_beams == 1:
            raise RnnhubError("language_model and hot_words need num_beams of 2 or more; 1 is greedy decoding.")
        if language_model is not None and not isinstance(language_model, LanguageModel):
            raise RnnhubError(f"language_model must be a language model; got a {type(language_model).__name__}.")
        self.alphabet, self.config, self.language_model = alphabet, config, language_model
        self._fusion = None if language_model is None else create_fusion(language_model.tokenizer, alphabet)
        self._hot_words = build_hot_word_automaton(config.hot_words, config.hot_word_boost, alphabet)
        self._options = SearchOptions(
            alphabet.blank,
            alphabet.space,
            width=config.num_beams or (DEFAULT_NUM_BEAMS if needs_beam_search else 1),
            margin=config.beam_margin,
            horizon=MAX_PENDING_SYMBOLS + max(map(len, config.hot_words), default=0),
            word_bonus=config.word_bonus if self._fusion else 0.0,
            scores_words=isinstance(self._fusion, WordEndFusion),
        )

    def __call__(self, log_probs: LogProbs) -> Transcript:
        """Decode a complete recording, (frames, symbols)."""
        stream = self.stream()
        stream.feed(log_probs)
        return stream.finish()

    def stream(self) -> CtcStream:
        """Start decoding a recording incrementally."""
        if self._options.width == 1:
            return GreedyStream(self.alphabet)
        fusion = None
        if self.language_model is not None and self._fusion:
            fusion = FusionState(self.language_model, self._fusion, self.config.lm_weight, self.alphabet)
        return BeamStream(self.alphabet, self._options, self._hot_words, fusion)
