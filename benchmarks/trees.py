"""Recursive networks in float32, forward alone and with gradients: level by level against node by node.

Run from the repository's root: python -m benchmarks.trees [--quick]
"""

import itertools
import random
import sys

import torch
from torch import Tensor

from benchmarks.timing import describe_machine, measure_min_times, summarize_ratios
from rnnhub.nn.recursive import COMPOSITIONS, Recursive

INPUT_SIZE, HIDDEN_SIZE = 300, 150  # as in Tai et al. 2015
MIN_WORDS, MAX_WORDS = 4, 34  # a sentence of the Stanford Sentiment Treebank has 19 on average


def sample_tree(words: int) -> list[int]:
    """Return each node's parent. Splits are biased to the left, to match the depth of that treebank's trees."""
    if words == 1:
        return [-1]
    split_index = 1 if random.random() < 0.5 else random.randint(1, words - 1)
    left, right, root = sample_tree(split_index), sample_tree(words - split_index), 2 * words - 2
    return [*left[:-1], root, *(len(left) + parent for parent in right[:-1]), root, -1]


def compose_node_by_node(composition: str, layer: Recursive, leaves: Tensor, trees: list[list[list[int]]]) -> Tensor:
    """Run the usual recursive implementation with `layer`'s weights. `trees` lists each node's children."""
    weights, inputs, outputs = layer.compose, iter(leaves), []
    products = {name: (each.weight, each.bias) for name, each in weights.named_children()}

    def project(name: str, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, *products[name])

    for tree in trees:
        hs, cs = [], []
        for children in tree:
            if not children:
                gates, retained_memory = project("leaf", next(inputs)), 0
            elif composition == "child-sum":
                h, c = (torch.stack([part[child] for child in children]) for part in (hs, cs))
                gates, retained_memory = project("parent", h.sum(0)), (project("forget", h).sigmoid() * c).sum(0)
            else:
                left, right = children
                gates = project("parent", h := torch.cat([hs[left], hs[right]]))
                if composition == "tree-lstm":
                    left_forget_gate, right_forget_gate = project("forget", h).sigmoid().chunk(2)
                    retained_memory = left_forget_gate * cs[left] + right_forget_gate * cs[right]
            if composition == "tanh":
                hs.append(gates.tanh())
            else:
                i, o, u = gates.chunk(3)
                cs.append(i.sigmoid() * u.tanh() + retained_memory)
                hs.append(o.sigmoid() * cs[-1].tanh())
        outputs += hs
    return torch.stack(outputs)


def measure_composition(composition: str, batch: int) -> dict[str, dict[str, float]]:
    layer, counts = (
        Recursive(composition, INPUT_SIZE, HIDDEN_SIZE),
        [random.randint(MIN_WORDS, MAX_WORDS) for _ in range(batch)],
    )
    parents, leaves = list(map(sample_tree, counts)), torch.randn(sum(counts), INPUT_SIZE, requires_grad=True)
    # Finding the children is excluded from the peer's time, while rnnhub's includes scheduling its levels.
    children = [[[child for child in range(n) if tree[child] == n] for n in range(len(tree))] for tree in parents]
    forward = {
        "peer": lambda: compose_node_by_node(composition, layer, leaves, children),
        "rnnhub": lambda: layer(leaves, parents),
    }

    def run_with_gradients(name: str) -> tuple[Tensor, ...]:
        output = forward[name]()
        return output, *torch.autograd.grad(output.square().sum(), [leaves, *layer.parameters()])

    for actual, expected in zip(run_with_gradients("rnnhub"), run_with_gradients("peer"), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    training = measure_min_times({name: lambda name=name: run_with_gradients(name) for name in forward})
    with torch.no_grad():
        return {"training": training, "prediction": measure_min_times(forward)}


def main() -> None:
    torch.manual_seed(0)
    random.seed(0)
    ratios: dict[str, list[float]] = {"training": [], "prediction": []}
    columns = " | ".join(f"{work}: node by node, ms | rnnhub, ms | ratio" for work in ratios)
    print(describe_machine(), f"\n\n| composition | trees | {columns} |\n" + "| --- " * 8 + "|")
    for case in itertools.product(COMPOSITIONS, (32,) if "--quick" in sys.argv else (1, 32, 256)):
        cells = list(map(str, case))
        for work, times in measure_composition(*case).items():
            ratios[work].append(times["peer"] / times["rnnhub"])
            cells += [f"{1e3 * times['peer']:.2f}", f"{1e3 * times['rnnhub']:.2f}", f"{ratios[work][-1]:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
    for work, values in ratios.items():
        print(f"{work}: {summarize_ratios(values)}")


if __name__ == "__main__":
    main()
