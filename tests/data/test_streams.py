import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import MemmapDataset, unpad_column, write_examples
from rnnhub.data.loading.streams import TokenStream, WindowBatchSampler


@pytest.mark.parametrize("partition", ["sequential", "random"])
@given(tokens=st.integers(1, 200), rows=st.integers(1, 7), window=st.integers(1, 9), ranks=st.integers(1, 3))
def test_token_stream_yields_each_target_once(tmp_path_factory, partition, tokens, rows, window, ranks):
    write_examples(directory := tmp_path_factory.mktemp("stream"), [{"ids": range(tokens)}], {})
    stream, sampler, seen = (
        TokenStream(MemmapDataset(directory)),
        WindowBatchSampler(tokens, rows, window, partition, 0),
        [],
    )
    for rank in range(ranks):
        batches = list(ShardedLoader(stream, sampler, stream.get_lengths, rank, ranks))
        assert len(batches) == len(sampler)
        windows = [unpad_column(batch | {"ids": batch["targets"]}, "ids") for batch in batches]
        for batch in batches:
            assert ((batch["ids"] + 1) % tokens == batch["targets"]).all()
        seen += [token for batch in windows for row in batch for token in row]
        is_state_reset = [not batch["context_lengths"].any() for batch in batches]
        if partition == "random":
            assert all(is_state_reset)
        elif rank < rows:
            assert is_state_reset == [True] + [False] * (len(sampler) - 1)
            for row in zip(*windows, strict=True):
                assert ((np.diff(np.concatenate(row)) - 1) % tokens == 0).all()
    assert sorted(seen) == list(range(tokens))


@pytest.mark.parametrize("partition", ["sequential", "random"])
def test_window_offset_varies_by_epoch(partition):
    sampler = WindowBatchSampler(1000, 4, 50, partition, 0)
    assert len({sampler.get_batches(epoch)[0][0, 0] % 50 for epoch in range(5)}) > 1
    assert np.array_equal(sampler.get_batches(3), sampler.get_batches(3))
