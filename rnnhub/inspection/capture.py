"""Captures the inputs of a model's modules while its pipeline runs, so that inspection is independent of the task."""

import contextlib
import copy
import functools
import inspect
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rnnhub.kernels.lengths import resolve_lengths
from rnnhub.models.decoder import Decoder
from rnnhub.models.encoder import TextEncoder
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.hierarchy import Hierarchy
from rnnhub.nn.recurrent import Recurrent, RecurrentStack
from rnnhub.text.reversible import ReversibleTokenizer
from rnnhub.utils.errors import RnnhubError
from rnnhub.workflows.load import from_pretrained, pipeline

logger = logging.getLogger(__name__)

MAX_STEPS = 400
MAX_CHARACTERS = 20 * MAX_STEPS  # rejects a much longer text before the model runs
EMPTY_INPUT_MESSAGE = "The input has no tokens or steps for this model."


class CapturedInput(NamedTuple):
    """A module's input sequences. A pipeline may split one input into several, such as its sentences."""

    rows: list[Tensor]  # each (time, size), non-empty
    tokens: list[str] | None  # of the concatenated rows, if each step is a token

    @property
    def starts(self) -> list[int]:
        """Each row's offset in the concatenated rows."""
        return list(itertools.accumulate(map(len, self.rows[:-1]), initial=0))


class CapturedLayer(NamedTuple):
    """A single layer of a model, and its input."""

    rnn: Recurrent
    call: CapturedInput


class _StopCapture(Exception):
    """Raised when a module runs a second time, to skip the rest of the pipeline."""


def load_model_copy(model: Any) -> tuple[Any, str]:
    """Return a private copy of `model` on the CPU, and its name. `model` is as for `rnnhub.pipeline`."""
    if isinstance(model, PreTrainedModel):
        return copy.deepcopy(model).cpu().float().eval(), "the model"
    if not isinstance(model, str | os.PathLike):
        raise RnnhubError(f"model must be a name, a directory or a loaded model; got {model!r:.60}.")
    return from_pretrained(model), str(model)


def check_input(model: Any, value: Any, max_characters: int = MAX_CHARACTERS) -> None:
    """Validate a text input. The pipeline validates any other input."""
    if model.input_modality != "text":
        return
    if not isinstance(value, str):
        raise RnnhubError(f"The input must be one text; got a {type(value).__name__}.")
    if len(value) > max_characters:
        raise RnnhubError(f"The input has {len(value):,} characters; the maximum is {max_characters:,}.")
    if not value.strip():
        raise RnnhubError("The input is empty.")


def _check_steps(steps: int) -> None:
    if not steps:
        raise RnnhubError(EMPTY_INPUT_MESSAGE)
    if steps > MAX_STEPS:
        raise RnnhubError(f"The input has {steps:,} steps; the maximum is {MAX_STEPS}.")


def capture_inputs(model: Any, modules: Sequence[nn.Module], value: Any) -> dict[nn.Module, CapturedInput]:
    """Return the first `x` and `lengths` of each of `modules` that runs on `value`. The hooks stay on `model`."""
    check_input(model, value)
    calls: dict[nn.Module, CapturedInput] = {}
    embedded_ids: list[Tensor] = []
    lower_modules: set[nn.Module] = set()

    def capture_ids(original: Any, ids: Tensor) -> Tensor:
        embedded_ids.append(ids)
        return original(ids)

    def make_captured_input(x: Tensor, lengths: list[int]) -> CapturedInput:
        _check_steps(sum(lengths))
        tokens = None
        if embedded_ids and embedded_ids[-1].shape == x.shape[:2]:
            rows = zip(embedded_ids[-1].tolist(), lengths, strict=True)
            ids = [token_id for row, length in rows for token_id in row[:length]]
            tokens = _decode_tokens(model.tokenizer, ids)
        return CapturedInput([row[:length] for row, length in zip(x, lengths, strict=True) if length], tokens)

    def capture_segments(_: nn.Module, args: tuple) -> None:
        """Capture a hierarchy's segments in input order; it passes them to its lower level grouped by length."""
        lower, pooling, x, sizes = args
        captured = make_captured_input(x, sizes.sum(1).tolist())
        rows = list(torch.cat(captured.rows).split(sizes[sizes > 0].tolist()))
        inputs: dict[nn.Module, list[Tensor]] = {m: [] for m in (*lower.modules(), pooling) if m in modules}
        lower_modules.update(inputs)
        with contextlib.ExitStack() as hooks:
            for module in inputs:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, args: inputs[m].append(args[0][0])))
            for row in rows:
                pooling(lower(row[None])[0], torch.tensor([len(row)]))
        calls.update({module: CapturedInput(module_rows, captured.tokens) for module, module_rows in inputs.items()})

    def capture_input(module: nn.Module, args: tuple, kwargs: dict) -> None:
        if module in lower_modules:
            return
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        lengths = resolve_lengths(arguments["x"], arguments.get("lengths")).tolist()
        if module in calls:
            if max(lengths) > 1:  # single steps come from generation
                logger.warning("The pipeline splits this input into chunks, and only the first is shown.")
            raise _StopCapture
        calls[module] = make_captured_input(arguments["x"], lengths)

    for module in model.modules():
        if isinstance(module, TextEncoder):  # a one-hot encoder has no embedding module to hook
            module.embed = functools.partial(capture_ids, module.embed)  # type: ignore[method-assign]
        elif isinstance(module, Hierarchy):
            module.register_forward_pre_hook(capture_segments)
    for module in modules:
        module.register_forward_pre_hook(capture_input, with_kwargs=True)
    with contextlib.suppress(_StopCapture):
        pipeline(model)(value)
    if not calls:
        raise RnnhubError(EMPTY_INPUT_MESSAGE)
    return calls


def _decode_tokens(tokenizer: Any, ids: list[int]) -> list[str]:
    if isinstance(tokenizer, ReversibleTokenizer):
        return list(tokenizer.decode_pieces(ids))
    return [tokenizer.tokens[token_id] for token_id in ids]


@torch.no_grad()
def capture_layers(model: Any, name: str, value: Any) -> list[CapturedLayer]:
    """Return each encoder layer that processes `value`, in float64 and in execution order."""
    stacks = list(_iter_encoder_stacks(model))
    if not stacks:
        raise RnnhubError(f"There is no recurrent layer in {name}.")
    captured: Any = capture_inputs(model, stacks, value)
    return [layer for stack, call in captured.items() for layer in _capture_stack_layers(stack, call)]


def _iter_encoder_stacks(module: nn.Module) -> Iterator[RecurrentStack]:
    """Yield the recurrent stacks in `module`, except for a decoder's."""
    if isinstance(module, RecurrentStack):
        yield module
    elif not isinstance(module, Decoder):
        for child in module.children():
            yield from _iter_encoder_stacks(child)


def _capture_stack_layers(stack: RecurrentStack, call: CapturedInput) -> list[CapturedLayer]:
    """Run `stack` in float64 on each row of `call`, and return each recurrent layer with its input."""
    stack = copy.deepcopy(stack).double()
    layers = [CapturedLayer(_extract_layer(stack, index), call._replace(rows=[])) for index in range(stack.num_layers)]

    def record_input(index: int, x: Tensor, *args: Any) -> tuple[Tensor, list[Tensor]]:
        layers[index].call.rows.append(x[0])
        return RecurrentStack._run_layer(stack, index, x, *args)

    stack._run_layer = record_input  # type: ignore[assignment]
    for row in call.rows:
        stack.forward(row.to(torch.float64, copy=True)[None])  # `forward` skips the hooks of `capture_inputs`
    return layers


def _extract_layer(stack: RecurrentStack, index: int) -> Recurrent:
    """Return layer `index` of `stack` as a single-layer module that shares its weights."""
    sizes = stack.output_size if index else stack.input_size, stack.hidden_size
    arguments = {name: getattr(stack, name) for name in ("bidirectional", "bias", "readout_size")}
    with torch.device("meta"):
        layer = Recurrent(stack.cell, *sizes, **arguments)
    weights = [weight for direction in stack.get_weights(index) for weight in direction if weight is not None]
    layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)), assign=True)
    return layer.requires_grad_(False)
