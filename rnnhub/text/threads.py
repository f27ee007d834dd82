"""A limit of `torch.get_num_threads()` on the `tokenizers` thread pool, which uses every core by default."""

import functools
import os
from collections.abc import Callable

import tokenizers
import torch

from rnnhub.utils.parallel.quota import apply_cpu_quota

_POOL_SIZE_VARIABLE = "RAYON_NUM_THREADS"
_PARALLELISM_VARIABLE = "TOKENIZERS_PARALLELISM"


@functools.cache
def initialize_thread_pool() -> int:
    """Fix the pool's size at torch's thread count, unless RAYON_NUM_THREADS is set, and return that count."""
    apply_cpu_quota()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disable_parallelism)
    thread_count = torch.get_num_threads()
    if _POOL_SIZE_VARIABLE not in os.environ:
        os.environ[_POOL_SIZE_VARIABLE] = str(thread_count)
        tokenizers.Tokenizer(tokenizers.models.BPE()).encode_batch(["", ""])
        os.environ.pop(_POOL_SIZE_VARIABLE, None)  # other libraries and child processes would read it too
    return thread_count


def _disable_parallelism() -> None:
    """Disable the pool in a forked child, which lacks its threads. `tokenizers` does so if the variable is unset."""
    if _PARALLELISM_VARIABLE in os.environ:
        os.environ[_PARALLELISM_VARIABLE] = "false"


def encode_with_thread_limit(
    encode_batch: Callable[[list[str]], list[tokenizers.Encoding]], texts: list[str]
) -> list[tokenizers.Encoding]:
    """Encode `texts`. If torch's thread count is now below the pool's, encode them singly on the calling thread."""
    if initialize_thread_pool() <= torch.get_num_threads():
        return encode_batch(texts)
    return [encode_batch([text])[0] for text in texts]
