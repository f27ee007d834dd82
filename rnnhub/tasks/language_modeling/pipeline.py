"""The pipeline that generates text, in the format of transformers' text-generation pipeline, and scores text."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field, model_validator
from torch import Tensor

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.decoding.sampling import SamplingConfig, sample_tokens
from rnnhub.nn.decode_step import compile_decode_step
from rnnhub.tasks.base.options import Strings
from rnnhub.tasks.base.pipeline import Pipeline, Record, join_columns
from rnnhub.tasks.language_modeling.model import LanguageModelingModel
from rnnhub.tasks.language_modeling.perplexity import compute_perplexities, count_text_units
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

PERPLEXITY_KEYS = {"token": "perplexity", "word": "word_perplexity"}  # by unit
WINDOW = 4096  # tokens per forward pass, so that activation memory does not grow with the text


class GenerationOptions(SamplingConfig):
    max_new_tokens: int = Field(50, ge=1, description="The maximum number of tokens to generate.")
    max_length: int | None = Field(
        None, ge=1, description="The maximum number of tokens including the prompt, unless max_new_tokens is given."
    )
    max_lines: int | None = Field(None, ge=1, description="Stop at this many new line breaks, and omit the last.")
    stop: Strings = Field((), description="Stop after the first occurrence of any of these strings.")
    do_sample: bool = Field(True, description="false is greedy decoding, like temperature=0.")
    num_return_sequences: int = Field(1, ge=1, le=1024, description="The number of texts to sample for each prompt.")
    return_full_text: bool = Field(True, description="Whether generated_text starts with the prompt.")
    details: Literal[False] = Field(False, description="Must be false: token ids and probabilities are not returned.")

    @model_validator(mode="before")
    @classmethod
    def _apply_transformers_conventions(cls, values: Mapping[str, Any]) -> Record:
        """Make top_k=0 keep every token, and give max_new_tokens precedence over max_length."""
        values = dict(values)
        if values.get("top_k") == 0:
            values["top_k"] = None
        if "max_new_tokens" in values:
            values["max_length"] = None
        return values


class Prompt(NamedTuple):
    """The start of one sequence to generate."""

    text: str
    ids: list[int]
    max_new_tokens: int
    sample_index: int = 0  # among the `num_return_sequences` of this text


class LanguageModelingPipeline(Pipeline[GenerationOptions]):
    model: LanguageModelingModel
    options_class = GenerationOptions

    def predict(self, inputs: str | Iterable[str], options: GenerationOptions) -> Any:
        """Return `[{"generated_text"}]` for one prompt, and one such list for each of several."""
        return self._map_inputs(functools.partial(self._generate_texts, options=options), inputs)

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """Generate lazily.

        Args:
            prompt: one text.
            options: as for a call.

        Returns:
            An iterator over the text of each new token.
        """
        if not isinstance(prompt, str):
            raise RnnhubError(f"The prompt to stream from must be one text; got a {type(prompt).__name__}.")
        return self.stream_pieces(prompt, self.parse_options(options))

    def stream_pieces(self, text: str, options: GenerationOptions) -> Iterator[str]:
        """Like `stream`, with validated `options`."""
        if options.num_return_sequences > 1:
            raise RnnhubError("A stream is one text, so num_return_sequences must be 1.")
        (prompt,) = self._encode_prompts([self._load_input(text, None)[0]], options)
        return self._decode_tokens(prompt, self._stream_tokens(prompt, options), options)

    def score(self, inputs: str | Iterable[str]) -> Any:
        """Compute log-probabilities.

        Args:
            inputs: one text or several.

        Returns:
            For each text, the natural log-probability of its tokens and a final line break, given a line break.
        """
        return self._map_inputs(lambda texts: [-totals["nats"] for totals in self._compute_nll(texts)], inputs)

    def perplexity(self, inputs: str | Iterable[str], *, per: str = "token") -> Any:
        """Compute perplexities, over the same tokens as `score`.

        Args:
            inputs: one text or several.
            per: "token" or "word".

        Returns:
            A float for each text.
        """
        if (key := PERPLEXITY_KEYS.get(per)) is None:
            raise make_unknown_name_error("unit", per, PERPLEXITY_KEYS)
        return self._map_inputs(
            lambda texts: [compute_perplexities(**totals)[key] for totals in self._compute_nll(texts)], inputs
        )

    def format_columns(self, result: list[Record]) -> Record:
        return join_columns(result)

    def _generate_texts(self, texts: list[str], options: GenerationOptions) -> list[list[Record]]:
        count = options.num_return_sequences
        prompts = [p._replace(sample_index=i) for p in self._encode_prompts(texts, options) for i in range(count)]
        sizes = [len(prompt.text) for prompt in prompts]
        results = self._run_sorted_batches(functools.partial(self._generate_batch, options=options), prompts, sizes)
        return [results[start : start + count] for start in range(0, len(results), count)]

    def _generate_batch(self, prompts: list[Prompt], options: GenerationOptions) -> list[Record]:
        # Steps are lazy, so the batch stops once no row requests another token.
        iterators, results = itertools.tee(self._sample_steps(prompts, options), len(prompts)), []
        for row, (prompt, steps) in enumerate(zip(prompts, iterators, strict=True)):
            text = "".join(self._decode_tokens(prompt, (step[row] for step in steps), options))
            results.append({"generated_text": prompt.text + text if options.return_full_text else text})
        return results

    def _encode_prompts(self, texts: list[str], options: GenerationOptions) -> Iterator[Prompt]:
        tokenizer, limit = self.model.tokenizer, options.max_length
        contexts = tokenizer.encode_batch([_normalize_newlines(self._strip_last_space(text)) for text in texts])
        for text, ids in zip(texts, contexts, strict=True):
            if limit and len(ids) >= limit:
                raise RnnhubError(
                    f"The prompt {text!r:.40} has {len(ids):,} tokens, so max_length={limit} leaves none to generate. "
                    "Use max_new_tokens."
                )
            yield Prompt(text, [tokenizer.newline, *ids], limit - len(ids) if limit else options.max_new_tokens)

    def _strip_last_space(self, text: str) -> str:
        """Remove a final space, which belongs to the next subword. Alone it is a rare token that degrades sampling."""
        return text.removesuffix(" ") if self.model.tokenizer.kind == "subword" else text

    def _sample_steps(self, prompts: list[Prompt], options: GenerationOptions) -> Iterator[list[int]]:
        """Yield each row's next token indefinitely. Each step must be requested in `_inference_mode`."""
        logits: Any = None
        state = None
        for ids, lengths in self._iterate_windows([prompt.ids for prompt in prompts]):
            latest, state = self.model.compute_next_logits(ids, lengths, state)
            logits = latest if logits is None else latest.where(lengths.to(self.device)[:, None] > 0, logits)
        step, state = compile_decode_step(self.model, self.model.step, state)
        seed_keys = [[*p.ids, -p.sample_index] if p.sample_index else p.ids for p in prompts]
        sampling = options if options.do_sample else options.model_copy(update={"temperature": 0})
        steps = sample_tokens(step, logits, state, seed_keys, sampling, banned_ids=[self.model.tokenizer.unknown_id])
        yield from map(torch.Tensor.tolist, steps)

    def _stream_tokens(self, prompt: Prompt, options: GenerationOptions) -> Iterator[int]:
        """Exit inference mode before each yield, so that the caller's code does not run in it."""
        steps = self._sample_steps([prompt], options)
        while True:
            with self._inference_mode():
                (token,) = next(steps)
            yield token

    def _decode_tokens(self, prompt: Prompt, tokens: Iterable[int], options: GenerationOptions) -> Iterator[str]:
        """Yield the non-empty text of each token, until a limit or a stop string is reached."""
        tokenizer, lines = self.model.tokenizer, itertools.count(1)
        tokens = itertools.islice(tokens, min(prompt.max_new_tokens, sys.maxsize))
        tokens = itertools.takewhile(lambda t: t != tokenizer.newline or next(lines) != options.max_lines, tokens)
        pieces = tokenizer.decode_pieces(tokens, prefix=prompt.text)
        if self._strip_last_space(prompt.text) != prompt.text:  # the prompt already has the first token's space
            pieces = itertools.chain([next(pieces, "").removeprefix(" ")], pieces)
        yield from filter(None, _truncate_at_stop(pieces, options.stop) if options.stop else pieces)

    def _compute_nll(self, texts: list[str]) -> list[Record]:
        """Return the arguments of `compute_perplexities` for each text."""
        tokenizer, texts = self.model.tokenizer, [_normalize_newlines(text).removesuffix("\n") for text in texts]
        rows, nats, state = tokenizer.encode_batch(texts), torch.zeros(len(texts), dtype=torch.float64), None
        for row in rows:  # in place, since a row may have millions of tokens
            row.insert(0, tokenizer.newline)
            row.append(tokenizer.newline)
        windows = zip(self._iterate_windows(rows, tail=1), self._iterate_windows(rows, head=1), strict=True)
        for (ids, lengths), (targets, _) in windows:
            token_nll, state = self.model.compute_token_nll(ids, lengths, targets, state)
            nats += token_nll.cpu().double().sum(1)
        totals = zip(texts, nats.tolist(), rows, strict=True)
        return [{"nats": total, "tokens": len(ids) - 1, **count_text_units(text)} for text, total, ids in totals]

    def _iterate_windows(self, rows: list[list[int]], head: int = 0, tail: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the ids (batch, time) and lengths of each window, without a row's first `head` and last `tail` ids."""
        for start in range(head, max(map(len, rows)) - tail, WINDOW):
            ids, lengths = pad_sequences([row[start : min(start + WINDOW, len(row) - tail)] for row in rows])
            yield ids.to(self.device), lengths


def _truncate_at_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Yield `pieces` up to the end of the first stop string, which may span several of them."""
    tail, max_length = "", max(map(len, stops))
    for piece in pieces:
        text = tail + piece
        if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
            yield text[len(tail) : min(ends)]
            return
        yield piece
        tail = text[-max_length:]


def _normalize_newlines(text: str) -> str:
    """Convert CRLF to LF, as the reader of training files does."""
    return text.replace("\r\n", "\n")
