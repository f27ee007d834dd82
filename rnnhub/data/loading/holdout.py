"""Stratified selection of validation rows for data without a validation split."""

import array
import hashlib
import logging
from collections.abc import Iterable

import numpy as np

from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)


def select_holdout_hashes(rows: Iterable[tuple[str, str]], fraction: float, seed: int) -> np.ndarray:
    """Return the `hash_text` values of about `fraction` of each stratum of the (text, stratum) `rows`.

    Texts that differ only in case and spacing stay in one split, and every stratum keeps a row in training.
    """
    if not 0 < fraction < 1:
        raise RnnhubError(f"The fraction to hold out for validation must be between 0 and 1, not {fraction}.")
    hashes, strata = _hash_rows(rows, seed)
    # A group is one text and its duplicates. The hashes are seeded, so their order is a shuffle.
    keys, first_rows, groups, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    stratum_sizes = np.bincount(strata)
    first_groups, last_groups = np.full(len(stratum_sizes), len(sizes)), np.zeros_like(stratum_sizes)
    np.minimum.at(first_groups, strata, groups)
    np.maximum.at(last_groups, strata, groups)

    # Rounding the running total keeps the overall fraction when there are many small strata.
    quotas = np.diff(np.round(np.cumsum(stratum_sizes) * fraction), prepend=0)
    group_strata = strata[first_rows]
    is_eligible = sizes <= quotas[group_strata]
    is_eligible[last_groups] = False
    is_held_out = _select_within_quotas(np.where(is_eligible, sizes, 0), group_strata, quotas)
    if not is_held_out.any():
        candidates = np.setdiff1d(np.arange(len(sizes)), last_groups[first_groups == last_groups])
        if not len(candidates):
            raise RnnhubError(
                f"Cannot hold out any of {len(hashes)} rows for validation, as no label has two different inputs. "
                "Add rows, or give a validation file."
            )
        is_held_out[candidates[sizes[candidates].argmin()]] = True
    mask = is_held_out[groups]
    logger.info("Holding out %s of %s rows for validation.", f"{mask.sum():,}", f"{len(mask):,}")
    return keys[is_held_out]


def hash_text(text: str, seed: int) -> int:
    key = f"{seed} {''.join(text.casefold().split())}"
    return int.from_bytes(hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def _hash_rows(rows: Iterable[tuple[str, str]], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's text hash and stratum index, in 12 bytes per row."""
    hashes, strata = array.array("Q"), array.array("i")
    indices: dict[str, int] = {}
    for text, stratum in rows:
        hashes.append(hash_text(text, seed))
        strata.append(indices.setdefault(stratum, len(indices)))
    return np.asarray(hashes), np.asarray(strata)


def _select_within_quotas(sizes: np.ndarray, strata: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Select the first nonempty groups of each stratum, while they bring it closer to its quota."""
    order = np.argsort(strata, kind="stable")
    sizes, strata = sizes[order], strata[order]
    offsets = np.cumsum(sizes) - sizes
    offsets -= offsets[np.searchsorted(strata, strata)]
    is_selected = np.zeros(len(order), bool)
    is_selected[order] = (sizes > 0) & (offsets + sizes / 2 <= quotas[strata])
    return is_selected
