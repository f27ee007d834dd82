import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.data.loading.batching import BUCKET_RATIO, LengthGroupedBatchSampler, ShardedLoader
from rnnhub.data.loading.dataset import MemmapDataset, write_examples

LENGTHS = np.random.default_rng(0).integers(0, 30, 53)


@pytest.fixture(scope="module")
def make_loader(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    write_examples(directory, ({"ids": [1] * length, "row": [row]} for row, length in enumerate(LENGTHS)), {})
    return lambda **options: ShardedLoader(
        MemmapDataset(directory), LengthGroupedBatchSampler(LENGTHS, 6, 100, 0), LENGTHS.take, **options
    )


def get_row_indices(batches):
    return [batch["row"][:, 0].tolist() for batch in batches]


@given(
    lengths=st.lists(st.integers(0, 300), min_size=1).map(np.array),
    max_rows=st.integers(1, 20),
    max_tokens=st.integers(1, 600),
    seed=st.none() | st.integers(0, 9),
)
def test_sampler_yields_each_row_once_within_limits(lengths, max_rows, max_tokens, seed):
    sampler = LengthGroupedBatchSampler(lengths, max_rows, max_tokens, seed)
    batches = sampler.get_batches(3)
    assert len(batches) == len(sampler)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    for rows in batches:
        assert 1 <= len(rows) <= max_rows
        assert len(rows) == 1 or len(rows) * lengths[rows].max() <= max_tokens


def test_sampler_fills_batches_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 200, 6400)
    batches = LengthGroupedBatchSampler(lengths, 32, 10**6, 0).get_batches(0)
    assert len(batches) == 200
    assert sum(len(rows) * lengths[rows].max() for rows in batches) < BUCKET_RATIO * lengths.sum()


def test_sampler_order_depends_on_seed_and_epoch():
    def get_order(seed, epoch):
        return np.concatenate(LengthGroupedBatchSampler(LENGTHS, 6, 100, seed).get_batches(epoch)).tolist()

    assert get_order(0, 1) == get_order(0, 1)
    assert len({tuple(get_order(seed, epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4
    assert LENGTHS[get_order(None, 5)].tolist() == sorted(LENGTHS)


@pytest.mark.parametrize("rank_count", [2, 3, 8])
def test_loader_shards_same_batches_for_any_rank_count(make_loader, rank_count):
    shards = [get_row_indices(make_loader(rank=rank, world_size=rank_count)) for rank in range(rank_count)]
    merged = [sorted(row for shard in step for row in shard) for step in zip(*shards, strict=True)]
    assert merged == [sorted(rows) for rows in get_row_indices(make_loader())]


def test_loader_resumes_at_any_batch(make_loader):
    all_batches = list(make_loader(accumulation=2, get_position=lambda: (2, 0)))
    for done in range(len(all_batches) + 1):
        remaining = list(make_loader(accumulation=2, get_position=lambda done=done: (2, done)))
        assert get_row_indices(remaining) == get_row_indices(all_batches[done:])
        assert [batch["weight"] for batch in remaining] == [batch["weight"] for batch in all_batches[done:]]


@pytest.mark.parametrize(("rank_count", "accumulation"), [(1, 1), (3, 1), (2, 4)])
def test_batch_weights_normalize_loss_per_step(make_loader, rank_count, accumulation):
    """With a loss of 1 per token, the mean over ranks and accumulated batches is 1."""
    loaders = [make_loader(rank=rank, world_size=rank_count, accumulation=accumulation) for rank in range(rank_count)]
    losses = np.array(
        [[batch["ids_lengths"].sum() * batch["weight"] for batch in rank_loader] for rank_loader in loaders]
    )
    steps = np.add.reduceat(losses.mean(0), range(0, losses.shape[1], accumulation)) / accumulation
    assert steps == pytest.approx(1)
