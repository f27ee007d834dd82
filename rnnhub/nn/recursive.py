"""Recursive networks, which compose each parent's vector from its children's, one tree level of the batch at a time.

A level is the set of nodes at one depth. Its children are exactly the next level, so no step reads or writes a table
of all nodes, and each step's backward pass touches only its own rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rnnhub.kernels.transfer import to_device
from rnnhub.nn.linear import Linear, linear
from rnnhub.nn.regularizers import apply_dropout, check_rate
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

Composition = Literal["tanh", "tree-lstm", "child-sum"]
State = tuple[Tensor, ...]  # each (nodes, hidden): the hidden state, and a Tree-LSTM's cell state
NO_PARENT = -1
MIN_FAST_TANH_SIZE = 4096  # above this, arithmetic costs more than an operation's call overhead


class _Composition(nn.Module):
    binary: bool

    def make_step(self) -> Callable[[State, Tensor, int], State]:
        """Return the function from child states, their `slots` (children,) and `parent_count` to the parent states.

        A slot is the parent's row or, if the composition is `binary`, twice that, plus one for a right child.
        """
        return self


class Tanh(_Composition):
    """`tanh(W [left; right] + b)` (Socher et al. 2011)."""

    binary = True

    def __init__(self, input_size: int, hidden_size: int, dropout: float) -> None:
        """Ignore `dropout`, which would erode the only state at every level."""
        super().__init__()
        self.leaf, self.parent = Linear(input_size, hidden_size), Linear(2 * hidden_size, hidden_size)

    def encode_leaves(self, x: Tensor) -> State:
        return (_tanh(self.leaf(x).to(x.dtype)),)

    def forward(self, children: State, slots: Tensor, parent_count: int) -> State:
        (h,) = children
        return (_tanh(self.parent(_pair_children(h, slots, parent_count)).to(h.dtype)),)


class _TreeLstm(_Composition):
    """The base of both Tree-LSTMs of Tai et al. 2015. Only leaves have an input."""

    def __init__(self, input_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        in_features = 2 * hidden_size if self.binary else hidden_size
        self.leaf, self.parent = Linear(input_size, 3 * hidden_size), Linear(in_features, 3 * hidden_size)
        self.forget, self.dropout = Linear(in_features, in_features), dropout
        nn.init.ones_(self.forget.bias)  # so that deep leaves reach the root at initialization

    def encode_leaves(self, x: Tensor) -> State:
        return self._compute_state(self.leaf(x).to(x.dtype))

    def _compute_state(self, gates: Tensor, *retained: Tensor) -> State:
        """Compute (h, c) from the pre-activation `gates` and the children's `retained` cell states."""
        input_gate, output_gate, update = gates.chunk(3, dim=1)
        c = sum(retained, start=input_gate.sigmoid() * apply_dropout(_tanh(update), self.dropout, self.training))
        return output_gate.sigmoid() * _tanh(c), c


class BinaryTreeLstm(_TreeLstm):
    """A Tree-LSTM with one forget gate per child, which also depends on the sibling."""

    binary = True

    def make_step(self) -> Callable[[State, Tensor, int], State]:
        """Concatenate the gates' weights, so that each level takes one matrix product."""
        weight = torch.cat([self.parent.weight, self.forget.weight])
        return functools.partial(self, weight=weight, bias=torch.cat([self.parent.bias, self.forget.bias]))

    def forward(self, children: State, slots: Tensor, parent_count: int, weight: Tensor, bias: Tensor) -> State:
        h, c = (_pair_children(part, slots, parent_count) for part in children)
        gates, forget = linear(h, weight, bias).to(h.dtype).split_with_sizes([self.parent.out_features, c.shape[1]], 1)
        return self._compute_state(gates, *(forget.sigmoid() * c).chunk(2, dim=1))


class ChildSumTreeLstm(_TreeLstm):
    """A Tree-LSTM for any number of unordered children."""

    binary = False

    def forward(self, children: State, slots: Tensor, parent_count: int) -> State:
        h, c = children
        gates = self.parent(sum_rows(h, slots, parent_count)).to(h.dtype)
        return self._compute_state(gates, sum_rows(self.forget(h).sigmoid() * c, slots, parent_count))


COMPOSITIONS: dict[str, type[Tanh | _TreeLstm]] = {
    "tanh": Tanh,
    "tree-lstm": BinaryTreeLstm,
    "child-sum": ChildSumTreeLstm,
}


def sum_rows(x: Tensor, slots: Tensor, parent_count: int) -> Tensor:
    """Sum the rows of `x` (rows, width) by their `slots` into (parent_count, width)."""
    return x.new_zeros(parent_count, x.shape[1]).index_add_(0, slots, x)


def _pair_children(x: Tensor, slots: Tensor, parent_count: int) -> Tensor:
    """Concatenate each parent's left and right child: (parent_count, 2 * width). A missing child is zeros."""
    return x.new_zeros(2 * parent_count, x.shape[1]).index_copy_(0, slots, x).view(parent_count, 2 * x.shape[1])


def _tanh(x: Tensor) -> Tensor:
    """Compute tanh from sigmoid, which is several times faster on a CPU. Only float32 is precise enough."""
    if x.numel() < MIN_FAST_TANH_SIZE or not x.is_cpu or x.dtype != torch.float32:
        return x.tanh()
    return (x + x).sigmoid_().mul(2).sub_(1)


class Recursive(nn.Module):
    """A recursive network over a batch of trees.

    Args:
        composition: "child-sum", or the binary "tanh" or "tree-lstm". For those, a single child has zeros as its right
            sibling, and (a b c) is binarized to (a (b c)).
        input_size: the number of features of a leaf.
        hidden_size: the size of each node's vector.
        dropout: the dropout probability on each node's update to a Tree-LSTM's cell state.
    """

    def __init__(self, composition: Composition, input_size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        if composition not in COMPOSITIONS:
            raise make_unknown_name_error("composition", composition, COMPOSITIONS)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.compose = COMPOSITIONS[composition](input_size, hidden_size, check_rate("dropout", dropout))

    def forward(self, leaves: Tensor, parents: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
        """Compute every node's vector.

        Args:
            leaves: (leaves, input_size), a row for each node without children, in node order.
            parents: for each tree, each node's parent, or -1 for the root. A node precedes its parent, and siblings
                are ordered from left to right.

        Returns:
            (nodes, hidden_size), with the trees concatenated.
        """
        schedule = _build_schedule(_concatenate_trees(parents), self.compose.binary)
        if leaves.shape != (expected := (len(schedule.leaves), self.input_size)):
            raise RnnhubError(f"These trees need leaves of shape {expected}; got {tuple(leaves.shape)}.")
        rows, slots, nodes = (to_device(torch.from_numpy(index), leaves.device) for index in schedule[:3])
        states = self.compose.encode_leaves(leaves.index_select(0, rows))
        leaves_by_level = zip(*(part.split(schedule.leaf_counts) for part in states), strict=True)
        level, step = next(leaves_by_level), self.compose.make_step()
        outputs = [level[0]]
        for level_slots, parent_count, level_leaves in zip(
            slots.split(schedule.sizes), schedule.parent_counts, leaves_by_level, strict=True
        ):
            level = tuple(map(torch.cat, zip(step(level, level_slots, parent_count), level_leaves, strict=True)))
            outputs.append(level[0])
        return torch.cat(outputs).index_select(0, nodes)


class _Schedule(NamedTuple):
    """The evaluation order: levels from the deepest to the roots and, within a level, parents before leaves."""

    leaves: np.ndarray  # the input's rows, level by level
    slots: np.ndarray  # each non-root node's slot in its parent level
    nodes: np.ndarray  # each input node's position in that order
    leaf_counts: list[int]  # of each level
    sizes: list[int]  # of each level but the last
    parent_counts: list[int]  # of each level but the first


def _concatenate_trees(trees: Sequence[Sequence[int] | np.ndarray]) -> np.ndarray:
    """Concatenate the trees' parent arrays, with node indices offset accordingly."""
    arrays = [np.asarray(tree) for tree in trees]
    if any(tree.ndim != 1 or tree.dtype.kind != "i" for tree in arrays):
        raise RnnhubError("parents must hold a list of integers for each tree.")
    sizes = np.array([len(tree) for tree in arrays], np.int64)
    ends = np.repeat(sizes.cumsum(), sizes)
    local = np.concatenate([sizes[:0], *arrays])
    parents, is_root = local + ends - np.repeat(sizes, sizes), local == NO_PARENT
    if not (is_root | ((np.arange(len(local)) < parents) & (parents < ends))).all():
        raise RnnhubError("Each node's parent must be a later node of the same tree, or -1.")
    return np.where(is_root, NO_PARENT, parents)


def _binarize_trees(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the binarized parents and a mask of right children. Each middle child gets a new, appended parent."""
    children = np.argsort(parents, kind="stable")[(parents == NO_PARENT).sum() :]
    ancestors = parents[children]
    changes = np.ones(len(ancestors) + 1, bool)
    changes[1:-1] = ancestors[1:] != ancestors[:-1]
    first, last = changes[:-1], changes[1:]
    middle, previous = ~first & ~last, np.arange(-1, len(ancestors) - 1)
    new_parents = np.where(middle | (last & middle[previous]), len(parents) + middle.cumsum() - 1, ancestors)
    extended = np.concatenate([parents, new_parents[previous[middle]]])
    is_right_child = np.arange(len(extended)) >= len(parents)
    extended[children], is_right_child[children] = new_parents, last & ~first
    return extended, is_right_child


def _compute_depths(parents: np.ndarray) -> np.ndarray:
    """Compute each node's depth by pointer jumping."""
    depths, ancestors = (parents != NO_PARENT).astype(np.int64), parents.copy()
    while len(active := np.flatnonzero(ancestors != NO_PARENT)):
        depths[active] += depths[ancestors[active]]
        ancestors[active] = ancestors[ancestors[active]]
    return depths


def _build_schedule(parents: np.ndarray, binary: bool) -> _Schedule:
    node_count = len(parents)
    if binary:
        parents, is_right_child = _binarize_trees(parents)
    depths = _compute_depths(parents)
    max_depth = depths.max(initial=1)  # at least one step, so that every weight gets a gradient
    is_leaf = np.bincount(parents[depths > 0], minlength=len(parents)) == 0
    groups = 2 * (max_depth - depths) + is_leaf
    counts = np.bincount(groups, minlength=2 * max_depth + 2)
    order = np.argsort(groups, kind="stable")
    positions = np.empty_like(order)
    positions[order] = np.arange(len(order))
    children = order[depths[order] > 0]
    rows = (positions - (counts.cumsum() - counts)[groups])[parents[children]]
    return _Schedule(
        leaves=(is_leaf.cumsum() - 1)[order[is_leaf[order]]],
        slots=2 * rows + is_right_child[children] if binary else rows,
        nodes=positions[:node_count],
        leaf_counts=counts[1::2].tolist(),
        sizes=(counts[::2] + counts[1::2])[:-1].tolist(),
        parent_counts=counts[2::2].tolist(),
    )
