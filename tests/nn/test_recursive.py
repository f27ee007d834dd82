import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rnnhub import RnnhubError
from rnnhub.nn.recursive import COMPOSITIONS, Recursive


@st.composite
def trees(draw):
    """Generate parent indices of any tree: unary, n-ary, and with non-adjacent siblings."""
    count = draw(st.integers(1, 12))
    return [*(draw(st.integers(node + 1, count - 1)) for node in range(count - 1)), -1]


def make_leaves(forest, size=3):
    count = sum(len(tree) - len(set(tree) - {-1}) for tree in forest)
    return torch.randn(count, size, dtype=torch.float64, requires_grad=True)


def run_reference(composition, layers, leaves, forest):
    """Evaluate the papers' equations one node at a time."""
    zero = leaves.new_zeros(layers.parent.out_features // (1 if composition == "tanh" else 3))

    def compute_state(gates, retained_memory):
        if composition == "tanh":
            return gates.tanh(), None
        i, o, u = gates.view(3, -1)
        c = i.sigmoid() * u.tanh() + retained_memory
        return o.sigmoid() * c.tanh(), c

    def compose_children(children):
        if composition == "child-sum":
            retained_memory = sum(layers.forget(h).sigmoid() * c for h, c in children)
            return compute_state(layers.parent(sum(h for h, _ in children)), retained_memory)
        left, *siblings = children
        right = compose_children(siblings) if len(siblings) > 1 else siblings[0] if siblings else (zero, zero)
        concatenated = torch.cat([left[0], right[0]])
        if composition == "tanh":
            return compute_state(layers.parent(concatenated), None)
        forget = layers.forget(concatenated).sigmoid().view(2, -1)
        return compute_state(layers.parent(concatenated), forget[0] * left[1] + forget[1] * right[1])

    inputs, outputs = iter(leaves), []
    for tree in forest:
        states = []
        for node in range(len(tree)):
            children = [states[child] for child in range(node) if tree[child] == node]
            states.append(compose_children(children) if children else compute_state(layers.leaf(next(inputs)), 0))
        outputs += [h for h, _ in states]
    return torch.stack(outputs)


@pytest.mark.parametrize("composition", COMPOSITIONS)
@given(forest=st.lists(trees(), min_size=1, max_size=4))
def test_recursive_matches_per_node_reference(composition, forest):
    layer, leaves = Recursive(composition, 3, 5).double(), make_leaves(forest)
    actual, expected = layer(leaves, forest), run_reference(composition, layer.compose, leaves, forest)
    torch.testing.assert_close(actual, expected)
    inputs, weights = [leaves, *layer.parameters()], torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, inputs, weights, materialize_grads=True) for output in (actual, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("composition", COMPOSITIONS)
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_recursive_matches_reference_for_large_levels(composition, autocast, tolerance):
    forest, layer = [[2, 2, 4, 4, -1]] * 200, Recursive(composition, 128, 256)
    leaves = make_leaves(forest, 128).float()
    with torch.autocast("cpu", enabled=autocast):
        actual = layer(leaves, forest)
    expected = run_reference(composition, layer.compose, leaves[-6:], forest[-2:])
    torch.testing.assert_close(actual[-10:], expected, atol=tolerance, rtol=0)
    gradients = (torch.autograd.grad(output.sum(), [*layer.parameters()]) for output in (actual[-10:], expected))
    torch.testing.assert_close(*gradients, atol=10 * tolerance, rtol=0)


@pytest.mark.parametrize("composition", COMPOSITIONS)
@pytest.mark.parametrize("forest", [[], [[-1]]])
def test_recursive_gives_all_weights_gradients_without_internal_nodes(composition, forest):
    layer = Recursive(composition, 3, 5).double()
    layer(make_leaves(forest), forest).sum().backward()
    assert all(weight.grad is not None for weight in layer.parameters())


@pytest.mark.parametrize("composition", ["tree-lstm", "child-sum"])
def test_recursive_applies_dropout_only_in_training(composition):
    forest, layer = [[2, 2, -1]], Recursive(composition, 3, 50, dropout=0.5).double()
    expected = run_reference(composition, layer.compose, leaves := make_leaves(forest), forest)
    assert 0.3 < (layer(leaves, forest)[:2] == 0).double().mean() < 0.7
    torch.testing.assert_close(layer.eval()(leaves, forest), expected)


class ElementCounter(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        result = function(*args, **kwargs or {})
        self.element_count += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_recursive_cost_is_linear_in_node_count(composition):
    def count_written_elements(leaf_count):
        deep_forest = [
            [leaf_count, *range(leaf_count, 2 * leaf_count - 1), *range(leaf_count + 1, 2 * leaf_count - 1), -1]
        ] * 4
        with ElementCounter() as counter:
            Recursive(composition, 3, 2).double()(make_leaves(deep_forest), deep_forest).sum().backward()
        return counter.element_count

    assert count_written_elements(60) < 2.1 * count_written_elements(30)


@pytest.mark.parametrize(
    ("forest", "message"),
    [
        ([[0]], "later node"),
        ([[1, 0]], "later node"),
        ([[1], [-1]], "later node"),
        ([[-2]], "later node"),
        ([2, 2, -1], "a list of integers for each tree"),
        ([[1.0, -1]], "a list of integers for each tree"),
        ([[2, 2, -1]], r"leaves of shape \(2, 3\); got \(1, 3\)"),
    ],
)
def test_recursive_rejects_invalid_forest(forest, message):
    with pytest.raises(RnnhubError, match=message):
        Recursive("tanh", 3, 5)(torch.zeros(1, 3), forest)
