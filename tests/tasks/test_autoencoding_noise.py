import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.data.loading.dataset import pad_sequences
from rnnhub.tasks.autoencoding.noise import NoiseConfig, corrupt_tokens

MASK = -1
RATES = st.sampled_from([0.0, 0.3, 0.99])


def corrupt_rows(sizes, **rates):
    """Return the row [1, ..., size] for each of `sizes`, after corruption."""
    ids, lengths = corrupt_tokens(*pad_sequences([range(1, size + 1) for size in sizes]), NoiseConfig(**rates), MASK)
    return [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]


@given(sizes=st.lists(st.integers(1, 9), max_size=6), drop=RATES, swap=RATES, mask=RATES)
def test_corrupt_tokens_keeps_final_token_and_adds_none(sizes, drop, swap, mask):
    for size, row in zip(sizes, corrupt_rows(sizes, drop_tokens=drop, swap_tokens=swap, mask_tokens=mask), strict=True):
        unmasked = [token for token in row if token != MASK]
        assert row[-1] == size
        assert len(unmasked) == len(set(unmasked) & set(range(1, size + 1)))
        assert drop or len(row) == size
        assert mask or unmasked == row
        assert swap or unmasked == sorted(unmasked)
        assert drop or all(token == MASK or abs(token - index) <= 1 for index, token in enumerate(row, 1))


@pytest.mark.parametrize("name", NoiseConfig.model_fields)
def test_corrupt_tokens_affects_configured_fraction(name):
    rows = corrupt_rows([201] * 100, **{name: 0.2})
    if name == "drop_tokens":
        changed_count = sum(201 - len(row) for row in rows)
    else:
        changed_count = sum(token != index for row in rows for index, token in enumerate(row, 1))
    assert changed_count / 20_000 == pytest.approx(0.2, abs=0.015)


def test_corrupt_tokens_swaps_any_adjacent_pair():
    assert {tuple(row) for row in corrupt_rows([4] * 99, swap_tokens=0.5)} == {(1, 2, 3, 4), (2, 1, 3, 4), (1, 3, 2, 4)}


def test_corrupt_tokens_does_not_modify_inputs():
    ids, lengths = pad_sequences([[5, 6, 7, 1]])
    corrupt_tokens(ids, lengths, NoiseConfig(drop_tokens=0.9, swap_tokens=0.9, mask_tokens=0.9), MASK)
    assert (ids.tolist(), lengths.tolist()) == ([[5, 6, 7, 1]], [4])


def test_corrupt_tokens_follows_torch_seed():
    def corrupt_with_seed(seed):
        torch.manual_seed(seed)
        return corrupt_rows([30], drop_tokens=0.2, swap_tokens=0.2, mask_tokens=0.2)

    assert corrupt_with_seed(1) == corrupt_with_seed(1) != corrupt_with_seed(2)
