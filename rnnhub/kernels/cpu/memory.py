"""A pool of reusable buffers. Page faults on new memory can cost more than a small layer's arithmetic."""

import collections
import math
import weakref

import numpy as np
import torch

ALIGNMENT = 64  # bytes in a cache line
MIN_POOLED_SIZE = 2**15  # floats; below this the allocator recycles memory by itself
MAX_POOL_SIZE = 2**28  # floats (1 GiB); free blocks beyond this are returned to the system
_CPU = torch.device("cpu")

# A deque's appends and pops are atomic, so threads and finalizers need no lock.
_free_blocks: dict[int, collections.deque[np.ndarray]] = collections.defaultdict(collections.deque)


def allocate_tensor(*shape: int) -> torch.Tensor:
    """Allocate an uninitialized float32 CPU tensor, regardless of torch's default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device=_CPU)


def allocate_pooled_tensor(*shape: int) -> torch.Tensor:
    """Allocate an uninitialized float32 CPU tensor whose memory returns to the pool when it is freed."""
    if (count := math.prod(shape)) < MIN_POOLED_SIZE:
        return allocate_tensor(*shape)
    size = 1 << (count - 1).bit_length() if count < MAX_POOL_SIZE else count  # pages that stay untouched cost nothing
    try:
        block = _free_blocks[size].pop()
    except IndexError:
        block = np.empty(size + ALIGNMENT // 4, np.float32)
    start = -block.ctypes.data % ALIGNMENT // 4
    view = block[start : start + count].reshape(shape)
    weakref.finalize(view, _release_block, size, block).atexit = False  # at exit, it would release blocks still in use
    return torch.from_numpy(view)


def _release_block(size: int, block: np.ndarray) -> None:
    if size + sum(other * len(blocks) for other, blocks in list(_free_blocks.items())) > MAX_POOL_SIZE:
        _free_blocks.clear()  # the free blocks may have the sizes of an earlier workload
    if size <= MAX_POOL_SIZE:
        _free_blocks[size].append(block)
