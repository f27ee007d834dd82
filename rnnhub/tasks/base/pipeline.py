"""The base pipeline: option parsing, input validation, and batching by length with the input order preserved."""

import abc
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast, overload

import numpy as np
import torch

from rnnhub.data.formats.files import summarize_error
from rnnhub.data.loading.batching import compute_batch_bounds
from rnnhub.kernels.precision import int8
from rnnhub.models.pretrained import PreTrainedModel
from rnnhub.nn.modes import evaluation_mode
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.settings import Settings
from rnnhub.utils.torch_internals import list_modules, list_own_tensors

AUTOCAST_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": None}  # by precision
MAX_BATCH_ELEMENTS = 2**15  # characters or frames, to bound memory. A longer input is a batch of its own
SORTED_BATCHES = 8  # the number of batches that are read ahead from an iterator and sorted by length
MAX_WHOLE_TEXT_CHARACTERS = 1_000_000  # for a model that encodes a text at once, with some kilobytes per word

Device = torch.device | str | int | None
Record = dict[str, Any]  # a result in transformers' format, or a table row
BatchFunction = Callable[[list[Any]], list[Any]]  # inputs -> one result for each
GroupFunction = Callable[[list[Any], list[int]], list[Any]]  # (inputs, their sizes) -> one result for each input
OptionsT = TypeVar("OptionsT", bound=Settings)


def check_positive_integer(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise RnnhubError(f"{name} must be a positive integer; got {value!r}.")


def wrap_single_result(result: Any) -> Any:
    """Put the dict for a single input in a list, as most of transformers' pipelines do."""
    return [result] if isinstance(result, dict) else result


def join_columns(results: list[Record]) -> Record:
    """Join several results for one input into the cells of one row."""
    return {key: " | ".join(str(result[key]) for result in results) for key in results[0]}


def _get_device(modules: list[torch.nn.Module]) -> torch.device:
    """Return the device of the first parameter or buffer. `model.parameters()` is too slow for every prediction."""
    for module in modules:
        if tensors := list_own_tensors([module]):
            return tensors[0].device
    raise RnnhubError("The model has no parameters or buffers.")


class Pipeline(abc.ABC, Generic[OptionsT]):
    """A stateless, thread-safe callable from raw inputs to plain Python results.

    It never modifies the model, which may be training. On the model's own device it uses the model itself, and so
    follows its weight updates and later moves. On another device it uses a copy.

    A subclass defines `options_class`, `predict` and `format_columns`. The fields of `options_class` are the keywords
    of a call, the `decoding.` settings of `rnnhub predict` and the parameters of an HTTP request.
    """

    options_class: type[OptionsT]
    input_name: ClassVar[str] = "text"
    max_characters: ClassVar[int] = 10_000_000  # for a model that tokenizes a text at once, but encodes it in parts

    def __init__(
        self, model: PreTrainedModel, device: Device = "cpu", batch_size: int = 256, precision: str = "float32"
    ) -> None:
        """See `rnnhub.pipeline` for the arguments."""
        if precision not in AUTOCAST_DTYPES:
            raise make_unknown_name_error("precision", precision, AUTOCAST_DTYPES)
        check_positive_integer("batch_size", batch_size)
        model_device = _get_device(list_modules(model))
        device = model_device if device is None else device
        try:
            (probe := torch.zeros(1, device="cpu" if device == -1 else device)).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # the type depends on the backend
            raise RnnhubError(f"Cannot use the device {device!r}: {summarize_error(error)}.") from None
        if probe.device != model_device:
            model = copy.deepcopy(model).to(probe.device).eval()
        self.model, self.device = model, probe.device
        self.batch_size, self.precision = batch_size, precision
        self._default_options = cast(OptionsT, self.options_class.model_construct())

    @overload
    def __call__(self, inputs: Iterator[Any], **options: Any) -> Iterator[Any]: ...
    @overload
    def __call__(self, inputs: object, **options: Any) -> Any: ...
    def __call__(self, inputs: object, **options: Any) -> Any:
        """Run the model.

        Args:
            inputs: one input, a list of inputs, or an iterator over inputs.
            options: fields of `options_class`.

        Returns:
            One result, a list of results or a lazy iterator, respectively. `predict` describes the task's results.
        """
        return self.predict(inputs, self.parse_options(options))

    def parse_options(self, values: Mapping[str, Any], section: str = "") -> OptionsT:
        """Validate call options. Error messages name a key as `section.key`."""
        if not values:  # validation would add to the latency of every call
            return self._default_options
        options = self.options_class.parse(values, section)
        self.check_options(options)
        return options

    def check_options(self, options: OptionsT) -> None:
        """Raise an error for valid options that this model does not support."""

    @abc.abstractmethod
    def predict(self, inputs: Any, options: OptionsT) -> Any:
        """Run the model as a call does, with validated `options`."""

    @abc.abstractmethod
    def format_columns(self, result: Any) -> Record:
        """Format the result for one input of a list as the cells of a table row."""

    def map_batches(self, predict_batch: BatchFunction, inputs: Iterable[Any]) -> Iterator[Any]:
        """Apply `predict_batch` to batches of `inputs` in inference mode, and yield the results in input order."""
        return self._iterate_results(functools.partial(self._run_batches, predict_batch), inputs)

    @contextlib.contextmanager
    def _inference_mode(self) -> Iterator[None]:
        with evaluation_mode(self.model) as modules:
            self.device = _get_device(modules)  # a Trainer moves the model when fitting starts and ends
            dtype, device_type = AUTOCAST_DTYPES[self.precision], self.device.type
            autocast: Any = contextlib.nullcontext()
            if dtype is not None or torch.is_autocast_enabled(device_type):
                autocast = torch.autocast(device_type, dtype, enabled=dtype is not None)
            with torch.inference_mode(), autocast, int8(self.precision == "int8"):
                yield

    def _is_single_input(self, value: Any) -> bool:
        return isinstance(value, str)

    def _load_input(self, value: Any, index: int | None) -> tuple[Any, int]:
        """Return the batch item for an input, and its size. `index` is None for a single input."""
        if len(value) > (limit := self.max_characters):
            name = "The text" if index is None else f"Input {index}"
            raise RnnhubError(f"{name} has {len(value):,} characters, and the limit is {limit:,}. Split it.")
        return value, len(value)

    def _load_inputs(self, inputs: Iterable[Any]) -> Iterator[tuple[Any, int]]:
        return itertools.starmap(self._load_checked_input, enumerate(inputs))

    def _load_checked_input(self, index: int, value: Any) -> tuple[Any, int]:
        if not self._is_single_input(value):
            raise RnnhubError(f"Input {index} is not a {self.input_name}, but {value!r:.60}.")
        return self._load_input(value, index)

    def _map_inputs(self, predict_batch: BatchFunction, inputs: Any, preprocess: BatchFunction = list) -> Any:
        """Validate `inputs`, and apply `predict_batch` in batches. Returns one result, a list or an iterator.

        `preprocess` runs on several batches at once, because a tokenizer's threads are slow directly after a batch,
        while torch's threads still spin.
        """
        return self._map_groups(lambda items, sizes: self._run_batches(predict_batch, preprocess(items), sizes), inputs)

    def _map_groups(self, predict_group: GroupFunction, inputs: Any) -> Any:
        """Like `_map_inputs`, but apply `predict_group` to groups of up to `SORTED_BATCHES` batches."""
        if self._is_single_input(inputs):
            item, size = self._load_input(inputs, None)
            return predict_group([item], [size])[0]
        if isinstance(inputs, bytes | Mapping) or not isinstance(inputs, Iterable) or getattr(inputs, "ndim", 1) != 1:
            name = self.input_name
            raise RnnhubError(f"The input must be a {name}, or a list of {name}s; got a {type(inputs).__name__}.")
        results = self._iterate_results(predict_group, inputs)
        return results if isinstance(inputs, Iterator) else list(results)

    def _iterate_results(self, predict_group: GroupFunction, inputs: Iterable[Any]) -> Iterator[Any]:
        group_size = self.batch_size * SORTED_BATCHES if self.batch_size > 1 else 1
        items, sizes, total_size = [], [], 0
        for item, size in self._load_inputs(inputs):
            items.append(item)
            sizes.append(size)
            if len(items) == group_size or (total_size := total_size + size) >= SORTED_BATCHES * MAX_BATCH_ELEMENTS:
                yield from predict_group(items, sizes)
                items, sizes, total_size = [], [], 0
        if items:
            yield from predict_group(items, sizes)

    def _run_batches(self, predict_batch: BatchFunction, items: Sequence[Any], sizes: list[int]) -> list[Any]:
        with self._inference_mode():
            return self._run_sorted_batches(predict_batch, items, sizes)

    def _run_sorted_batches(self, predict_batch: BatchFunction, items: Sequence[Any], sizes: list[int]) -> list[Any]:
        """Like `_run_batches`, for a caller that is already in `_inference_mode`, which visits every submodule."""
        if len(items) == 1:
            return list(predict_batch(list(items)))
        order = sorted(range(len(items)), key=sizes.__getitem__)
        results: list[Any] = [None] * len(items)
        for start, end in itertools.pairwise(compute_batch_bounds(np.sort(sizes), self.batch_size, MAX_BATCH_ELEMENTS)):
            indices = sorted(order[start:end])  # so that inspection's hooks see a text's segments in order
            for index, result in zip(indices, predict_batch([items[i] for i in indices]), strict=True):
                results[index] = result
        return results
