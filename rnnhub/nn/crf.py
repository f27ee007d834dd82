"""The linear-chain conditional random field of Lafferty et al. 2001, on ragged batches."""

from collections.abc import Sequence
from typing import Literal, TypeGuard, get_args

import numpy as np
import torch
from torch import Tensor, nn

from rnnhub.kernels.crf import CRFParameters
from rnnhub.kernels.dispatch import Backend, select_crf_implementation
from rnnhub.kernels.lengths import Lengths, resolve_lengths
from rnnhub.kernels.transfer import to_tensor
from rnnhub.text.schemes import get_allowed_transitions
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.torch_internals import is_functorch_active, is_torch_compiling

Indices = Tensor | np.ndarray | Sequence[Sequence[int]]
Method = Literal["nll", "viterbi", "marginals", "span_probabilities"]


class CRF(nn.Module):
    """A linear-chain CRF, in which a path's score is the sum of its emissions and transitions.

    Parameters are named and shaped as in pytorch-crf. Every method takes `emissions` (batch, time, tags) and `lengths`
    (batch,), each from 0 to time, as a list or a tensor on any device. Padding may hold any value. The arithmetic is
    float32, or float64 for float64 emissions.

    Args:
        tags: the number of tags; or their names, in which case paths that their scheme forbids have zero probability.
        learn_transitions: if False, there are no parameters, which gives a softmax tagger constrained decoding.
        backend: "reference" runs plain PyTorch instead of the kernels, and "triton" the CUDA kernels.
    """

    def __init__(self, tags: int | Sequence[str], *, learn_transitions: bool = True, backend: Backend = "auto") -> None:
        super().__init__()
        if backend not in get_args(Backend):
            raise make_unknown_name_error("backend", backend, get_args(Backend))
        self.num_tags, self.tag_names = _parse_tags(tags)
        self.learn_transitions, self.backend = learn_transitions, backend

        # Not a buffer: it stays out of the state_dict, and on the CPU whatever the device, "meta" included.
        allowed = np.ones((self.num_tags + 1, self.num_tags + 1), bool)
        if self.tag_names:
            allowed[-1, :-1], allowed[:-1, :-1], allowed[:-1, -1] = get_allowed_transitions(self.tag_names)
        self._allowed = torch.from_numpy(allowed)

        def make_scores(*shape: int) -> Tensor:
            if learn_transitions:
                return nn.Parameter(torch.empty(shape))
            return torch.from_numpy(np.zeros(shape, np.float32))

        self.start_transitions, self.end_transitions = make_scores(self.num_tags), make_scores(self.num_tags)
        self.transitions = make_scores(self.num_tags, self.num_tags)
        if not self.transitions.is_meta:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"{self.tag_names or self.num_tags}" + ("" if self.learn_transitions else ", learn_transitions=False")

    def forward(self, emissions: Tensor, tags: Indices, *, lengths: Lengths = None) -> Tensor:
        """Compute `nll`, for wrappers that call the module."""
        return self.nll(emissions, tags, lengths=lengths)

    def nll(self, emissions: Tensor, tags: Indices, *, lengths: Lengths = None) -> Tensor:
        """Compute the negative log-likelihood of `tags`.

        Args:
            tags: (batch, time). Tags on a GPU are not validated: there, invalid ones give a loss that is not finite.

        Returns:
            (batch,): each sequence's loss; zero for an empty sequence.
        """
        return self._run_method("nll", emissions, lengths, tags)

    def viterbi(self, emissions: Tensor, *, lengths: Lengths = None) -> Tensor:
        """Return the most probable tags (batch, time), with zeros at padding."""
        return self._run_method("viterbi", emissions, lengths)

    def decode(self, emissions: Tensor, *, lengths: Lengths = None) -> list[list[int]]:
        """Return the most probable tags of each sequence as a list, without padding."""
        paths = self.viterbi(emissions, lengths=lengths).tolist()
        if lengths is None:
            return paths
        length_list = lengths.tolist() if isinstance(lengths, Tensor) else lengths
        return [row[:count] for row, count in zip(paths, length_list, strict=True)]

    def marginals(self, emissions: Tensor, *, lengths: Lengths = None) -> Tensor:
        """Return the probability (batch, time, tags) of each tag at each step, with zeros at padding."""
        return self._run_method("marginals", emissions, lengths)

    def span_probabilities(
        self, emissions: Tensor, tags: Indices, spans: Indices, *, lengths: Lengths = None
    ) -> Tensor:
        """Compute the probability that all steps of each span have the given `tags`.

        Args:
            tags: (batch, time).
            spans: (n, 3): each span's batch index, start and exclusive end.

        Returns:
            (n,): the probabilities, without gradients.
        """
        return self._run_method("span_probabilities", emissions, lengths, tags, spans)

    def _run_method(
        self,
        method: Method,
        emissions: Tensor,
        lengths: Lengths,
        tags: Indices | None = None,
        spans: Indices | None = None,
    ) -> Tensor:
        if not isinstance(emissions, Tensor):
            raise RnnhubError(f"emissions must be a tensor; got {type(emissions).__name__}.")
        shape = emissions.shape
        if len(shape) != 3 or shape[2] != self.num_tags or not emissions.is_floating_point():
            raise RnnhubError(
                f"emissions must be floats of shape (batch, time, {self.num_tags}); "
                f"got {emissions.dtype} of shape {tuple(shape)}."
            )
        parameters = CRFParameters(self.transitions, self.start_transitions, self.end_transitions, self._allowed)
        if self.learn_transitions and emissions.device != (device := parameters.transitions.device):
            raise RnnhubError(f"emissions are on {emissions.device}, but the CRF is on {device}.")
        if emissions.element_size() < 4:
            emissions = emissions.float()
        lengths = resolve_lengths(emissions, lengths)
        if is_torch_compiling():
            from rnnhub.nn import ops

            tags, spans = (None if indices is None else to_tensor(indices) for indices in (tags, spans))
            inputs = [emissions, *parameters[:3]]
            return ops.crf(inputs, self._allowed, lengths, tags, spans, method, self.backend, self.tag_names)
        return run_crf_method(method, self.backend, parameters, self.tag_names, emissions, lengths, tags, spans)


def run_crf_method(
    method: Method,
    backend: Backend,
    parameters: CRFParameters,
    tag_names: list[str] | None,
    emissions: Tensor,
    lengths: Tensor,
    tags: Indices | None,
    spans: Indices | None,
) -> Tensor:
    """Validate the `tags` and `spans` that `method` takes, and run it on the implementation that `backend` selects."""
    implementation = select_crf_implementation(backend, parameters, emissions)
    if method == "viterbi":
        return implementation.decode_viterbi(parameters, emissions, lengths)
    if method == "marginals":
        return implementation.compute_marginals(parameters, emissions, lengths)
    if method == "nll" and _is_device_resident(tags, emissions):
        return implementation.compute_nll(parameters, emissions, tags.long(), lengths)
    batch, time, tag_count = emissions.shape
    valid_mask = np.arange(time) < _to_numpy(lengths)[:, None]
    values = _to_integer_matrix("tags", tags, batch, time) * valid_mask  # a copy, with zeros at padding
    if values.size and values.view(np.uint64).max() >= tag_count:  # as unsigned, negative tags are too large
        row, step = np.argwhere((values < 0) | (values >= tag_count))[0]
        raise RnnhubError(f"tags must lie between 0 and {tag_count - 1}; tags[{row}, {step}] is {values[row, step]}.")
    tags = torch.from_numpy(values)
    if method == "span_probabilities":
        spans = _check_spans(spans, lengths)
        return implementation.compute_span_probabilities(parameters, emissions, tags, lengths, spans)
    if tag_names:
        _check_constraints(values, valid_mask, _to_numpy(parameters.allowed), tag_names)
    return implementation.compute_nll(parameters, emissions, tags, lengths)


def _check_constraints(tags: np.ndarray, valid_mask: np.ndarray, allowed: np.ndarray, tag_names: list[str]) -> None:
    boundary = len(tag_names)  # the index of the start and of the end in `allowed`
    path = np.full((len(tags), tags.shape[1] + 2), boundary)
    np.copyto(path[:, 1:-1], tags, where=valid_mask)
    is_allowed = allowed.take(path[:, :-1] * (boundary + 1) + path[:, 1:])
    if not is_allowed.all():
        row, step = np.argwhere(~is_allowed)[0]
        previous_name = [*map(repr, tag_names), "the start"][path[row, step]]
        next_name = [*map(repr, tag_names), "the end"][path[row, step + 1]]
        raise RnnhubError(f"tags[{row}] breaks the scheme at step {step}: {next_name} cannot follow {previous_name}.")


def _is_device_resident(tags: Indices | None, emissions: Tensor) -> TypeGuard[Tensor]:
    """Return whether `tags` is a well-formed tensor on the emissions' GPU, where validation would synchronize."""
    if not isinstance(tags, Tensor) or not tags.is_cuda:
        return False
    is_integer = tags.dtype in (torch.int32, torch.int64)
    return is_integer and tags.device == emissions.device and tags.shape == emissions.shape[:2]


def _parse_tags(tags: object) -> tuple[int, list[str] | None]:
    if isinstance(tags, int | np.integer) and tags > 0:
        return int(tags), None
    names = list(tags) if isinstance(tags, Sequence | np.ndarray) and not isinstance(tags, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise RnnhubError(f"A CRF takes a positive number of tags or a list of their names; got {tags!r}.")
    return len(names), [str(name) for name in names]


def _to_numpy(tensor: Tensor) -> np.ndarray:
    """Convert `tensor` for validation in NumPy, which is several times faster than torch at these sizes."""
    if is_functorch_active():  # torch.func hides every tensor's memory
        return np.array(tensor.tolist()).reshape(tensor.shape)
    return tensor.numpy(force=True)


def _to_integer_matrix(name: str, values: Indices | None, rows: int | None, columns: int) -> np.ndarray:
    """Convert `values` to a contiguous int64 matrix (rows, columns). `rows=None` accepts any row count."""
    expected = f"{name} must be integers of shape ({'n' if rows is None else rows}, {columns})"
    try:
        array = _to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)
    except (TypeError, ValueError):  # rows of different lengths, or a type that NumPy lacks
        raise RnnhubError(f"{expected}.") from None
    if array.shape == (0,):
        array = array.reshape(0, columns)
    has_shape = array.ndim == 2 and array.shape[1] == columns and rows in (None, len(array))
    if not has_shape or (array.size and array.dtype.kind not in "iu"):
        raise RnnhubError(f"{expected}; got {array.dtype} of shape {array.shape}.")
    return np.ascontiguousarray(array, np.int64)


def _check_spans(spans: Indices | None, lengths: Tensor) -> Tensor:
    values, length_list = _to_integer_matrix("spans", spans, None, 3).copy(), lengths.tolist()
    for row, start, end in values.tolist():
        if not (0 <= row < len(length_list) and 0 <= start < end <= length_list[row]):
            raise RnnhubError(f"The span (row {row}, start {start}, end {end}) is empty or outside its sequence.")
    return torch.from_numpy(values)
