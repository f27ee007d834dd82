import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from rnnhub.data.loading.dataset import MemmapDataset, pad_sequences, unpad_column, write_examples

VALUES = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=5)


@given(rows=st.lists(st.fixed_dictionaries({"ids": VALUES, "tags": VALUES}), min_size=1), data=st.data())
def test_memmap_dataset_returns_rows_in_requested_order(tmp_path_factory, rows, data):
    write_examples(directory := tmp_path_factory.mktemp("store"), rows, {})
    dataset, indices = MemmapDataset(directory), data.draw(st.lists(st.integers(0, len(rows) - 1)))
    batch = dataset.get_batch(np.array(indices, np.int64))
    assert len(dataset) == len(rows)
    for column in ("ids", "tags"):
        expected = [rows[row][column] for row in indices]
        assert unpad_column(batch, column) == expected
        assert torch.equal(batch[column], pad_sequences(expected)[0])
        assert dataset.get_lengths(column).tolist() == [len(row[column]) for row in rows]


def test_pad_sequences_pads_with_zeros_to_at_least_one_column():
    assert [part.tolist() for part in pad_sequences([[7, 8], [], [9]])] == [[[7, 8], [0, 0], [9, 0]], [2, 0, 1]]
    assert pad_sequences([[]])[0].shape == (1, 1)
    assert pad_sequences([])[0].shape == (0, 1)


def test_write_examples_saves_final_metadata(tmp_path):
    metadata = {"seen": []}

    def iter_examples():
        yield {"ids": [1]}
        metadata["seen"].append("北")

    write_examples(tmp_path, iter_examples(), metadata)
    assert MemmapDataset(tmp_path).metadata == {"seen": ["北"]}
