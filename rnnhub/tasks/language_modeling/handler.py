"""The HTTP handler for Hugging Face's text-generation requests, with token streaming."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from rnnhub.tasks.base.handler import Handler
from rnnhub.tasks.base.pipeline import Record
from rnnhub.tasks.language_modeling.pipeline import GenerationOptions, LanguageModelingPipeline

CHARACTERS_PER_TOKEN = 4


class LanguageModelingHandler(Handler):
    """For each prompt, a list of {generated_text}. A stream's events have token.text, and the last generated_text."""

    pipeline: LanguageModelingPipeline
    widget, parameters_class = "generation", GenerationOptions
    default_parameters: ClassVar[Mapping[str, Any]] = {"seed": None, "return_full_text": False}
    max_parameters: ClassVar[Mapping[str, int]] = {
        "max_new_tokens": 2**31,
        "max_length": 2**31,
        "num_return_sequences": 16,
        "stop": 8,
    }
    max_cost = 2048
    cost_unit = f"tokens (the new tokens, and one for every {CHARACTERS_PER_TOKEN} characters of a prompt)"

    def estimate_cost(self, item: str, parameters: GenerationOptions) -> float:
        token_count = (parameters.max_length or parameters.max_new_tokens) + len(item) // CHARACTERS_PER_TOKEN
        return token_count * parameters.num_return_sequences

    def stream_events(self, item: str, parameters: GenerationOptions) -> Iterator[Record]:
        pieces = self.pipeline.stream_pieces(item, parameters)
        generated = [next(pieces, "")]
        for piece in pieces:  # one token of lookahead, since only the last event has generated_text
            yield _build_event(generated, None)
            generated.append(piece)
        yield _build_event(generated, item * parameters.return_full_text + "".join(generated))

    def get_widget_settings(self) -> Record:
        token_count = 240 if self.pipeline.model.tokenizer.kind == "character" else 80
        return super().get_widget_settings() | {"parameters": {"max_new_tokens": token_count}}


def _build_event(pieces: list[str], generated_text: str | None) -> Record:
    """Return the event for the last of `pieces`."""
    return {"index": len(pieces) - 1, "token": {"text": pieces[-1], "special": False}, "generated_text": generated_text}
