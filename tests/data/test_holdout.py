import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnhub import RnnhubError
from rnnhub.data.loading import holdout


def compute_holdout_mask(rows, fraction, seed):
    """Return a boolean mask of the held-out rows."""
    rows = list(rows)
    held_out = holdout.select_holdout_hashes(iter(rows), fraction, seed)
    return np.isin(np.array([holdout.hash_text(text, seed) for text, _ in rows], np.uint64), held_out)


def test_holdout_takes_fraction_of_each_stratum():
    rows = [(f"text {index}", "rare" if index % 10 == 0 else "common") for index in range(1000)] + [("only", "single")]
    mask = compute_holdout_mask(iter(rows), 0.1, seed=0)
    assert collections.Counter(rows[index][1] for index in np.flatnonzero(mask)) == {"common": 90, "rare": 10}


def test_holdout_reaches_fraction_with_many_small_strata():
    assert compute_holdout_mask([(str(index), str(index // 3)) for index in range(300)], 0.1, seed=0).sum() == 30


def test_holdout_excludes_frequently_repeated_text():
    rows = [("ok", "a")] * 500 + [(str(index), "a") for index in range(500)]
    for seed in range(20):
        mask = compute_holdout_mask(rows, 0.1, seed)
        assert (mask[:500].sum(), mask[500:].sum()) == (0, 100)


def test_holdout_depends_only_on_seed():
    rows = [(str(index), "a") for index in range(20)]
    assert np.flatnonzero(compute_holdout_mask(rows, 0.2, seed=0)).tolist() == [1, 5, 16, 18]
    assert np.flatnonzero(compute_holdout_mask(rows, 0.2, seed=1)).tolist() != [1, 5, 16, 18]


@given(st.lists(st.tuples(st.text("aAb ", max_size=3), st.sampled_from("xyz"))), st.floats(0.01, 0.99))
def test_holdout_groups_duplicates_and_keeps_every_stratum_in_training(rows, fraction):
    keys = [text.lower().replace(" ", "") for text, _ in rows]

    def get_remaining_strata(held_out):
        return {stratum for key, (_, stratum) in zip(keys, rows, strict=True) if key not in held_out}

    if not any(get_remaining_strata({key}) == get_remaining_strata(set()) for key in keys):
        with pytest.raises(RnnhubError, match="Cannot hold out"):
            compute_holdout_mask(rows, fraction, seed=0)
        return
    mask = compute_holdout_mask(rows, fraction, seed=0)
    held_out = {keys[index] for index in np.flatnonzero(mask)}
    assert held_out
    assert mask.tolist() == [key in held_out for key in keys]
    assert get_remaining_strata(held_out) == get_remaining_strata(set())
