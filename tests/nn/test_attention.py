from typing import get_args

import pytest
import torch
import torch.nn.functional as F

from rnnhub.models.decoder import Decoder, DecoderConfig
from rnnhub.nn import attention as module
from rnnhub.nn.attention import Attention, AttentionType
from rnnhub.nn.cells import list_cells

VALID_MASK = torch.arange(5) < torch.tensor([5, 2, 1])[:, None]


def test_general_attention_matches_torch_multihead_attention():
    layer, reference = Attention("general", 8, heads=2), torch.nn.MultiheadAttention(8, 2, batch_first=True)
    reference.in_proj_weight.data = torch.cat([layer.query.weight, layer.key.weight, layer.value.weight])
    reference.in_proj_bias.data = F.pad(layer.query.bias, (0, 16))
    reference.out_proj.load_state_dict(layer.output.state_dict())
    queries, states = torch.randn(3, 4, 8), torch.randn(3, 5, 8)
    expected = reference(queries, states, states, key_padding_mask=~VALID_MASK, average_attn_weights=False)
    memory = layer.build_memory(states, VALID_MASK)
    torch.testing.assert_close((layer(queries, memory), layer.compute_weights(queries, memory)), expected)


@pytest.mark.parametrize("attention_type", ["additive", "dot"])
def test_attention_scores_match_equations(attention_type):
    layer, query, states = Attention(attention_type, 4), torch.randn(4), torch.randn(5, 4)
    if attention_type == "dot":
        scores = [query @ key / 2 for key in states]
    else:
        scores = [layer.vector @ (layer.query(query) + layer.key(key)).tanh() for key in states]
    weights = layer.compute_weights(query[None, None], layer.build_memory(states[None], VALID_MASK[:1]))
    torch.testing.assert_close(weights.flatten(), torch.stack(scores).softmax(0))


def test_additive_attention_chunking_bounds_saved_tensors(monkeypatch):
    layer, queries, states = Attention("additive", 32, 2), torch.randn(1, 40, 32), torch.randn(1, 50, 32)

    def measure_saved_size():
        saved_sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t.numel()) or t, lambda t: t):
            context = layer(queries, layer.build_memory(states, torch.ones(1, 50, dtype=torch.bool)))
        return sum(saved_sizes), (context, torch.autograd.grad(context.square().sum(), list(layer.parameters())))

    unchunked_size, expected = measure_saved_size()
    monkeypatch.setattr(module, "MAX_ADDITIVE_ELEMENTS", 5000)
    chunked_size, actual = measure_saved_size()
    torch.testing.assert_close(actual, expected)
    assert chunked_size < 40 * 50 * 32 < unchunked_size


@pytest.mark.parametrize(
    ("cell", "attention", "reads_summary"),
    [
        *((cell, "general", False) for cell in list_cells()),
        *(("lstm", attention_type, False) for attention_type in ("none", *get_args(AttentionType))),
        ("gru", "none", True),
    ],
)
def test_decoder_steps_with_shared_memory_match_per_row_forward(cell, attention, reads_summary):
    decoder = Decoder(DecoderConfig(hidden_size=8, cell=cell), 6, attention, 4, reads_summary).eval()
    summary, states, x = torch.randn(3, 8), torch.randn(3, 5, 8), torch.randn(4, 7, 6)
    source_indices = torch.tensor([0, 0, 1, 1])
    state, steps = decoder.build_state(summary, states, VALID_MASK).select(source_indices, torch.tensor([0, 1])), []
    assert all(len(memory.keys) == 2 for memory in state.memories)
    for step in x.split(1, 1):
        output, state, _ = decoder(step, state)
        steps.append(output)
    for row, source_index in enumerate(source_indices.tolist()):
        valid_states = states[source_index, VALID_MASK[source_index]][None]
        expected, _, _ = decoder(
            x[row, None],
            decoder.build_state(summary[source_index, None], valid_states, VALID_MASK[:1, : valid_states.shape[1]]),
        )
        torch.testing.assert_close(torch.cat(steps, 1)[row], expected[0], atol=1e-4, rtol=1e-4)
