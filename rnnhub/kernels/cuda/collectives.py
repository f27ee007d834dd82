"""Collective operations on whole rows, GEMMs and reductions, for a group of Triton programs.

Each program owns a tile of `ROWS` sequences by `BLOCK` columns. It stores its tile in a mailbox in global memory, waits
at a barrier, and loads the tiles of all programs. A mailbox is (ROWS, PITCH), with zeros past the row's width.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

ROWS = tl.constexpr(16)  # the minimum tile height of a tensor core


@triton.jit
def grid_barrier(arrival_count: tensor, barrier_index: tensor, GROUP_SIZE: constexpr) -> None:
    """Wait until all programs of the group reach barrier number `barrier_index`, and their stores are visible.

    One thread executes the atomics. The block barriers order all stores before its release, and loads after its
    acquire.
    """
    tl.debug_barrier()
    if GROUP_SIZE > 1:
        arrived = tl.atomic_add(arrival_count, 1, sem="acq_rel", scope="gpu") + 1
        while arrived < barrier_index * GROUP_SIZE:
            arrived = tl.atomic_add(arrival_count, 0, sem="acquire", scope="gpu")
        tl.debug_barrier()


@triton.jit
def store_tile(mailbox: tensor, tile: tensor, columns: tensor, valid_mask: tensor, PITCH: constexpr) -> None:
    """Store `tile` (ROWS, BLOCK) at `columns` (1, BLOCK), in the mailbox's dtype."""
    rows = tl.arange(0, ROWS)[:, None]
    tl.store(mailbox + rows * PITCH + columns, tl.where(valid_mask, tile, 0.0).to(mailbox.dtype.element_ty))


@triton.jit
def load_rows(mailbox: tensor, start: tensor, PITCH: constexpr, WARPS: constexpr, DEPTH: constexpr) -> tensor:
    """Load (WARPS, ROWS, DEPTH) from column `start`. A GEMM is split by depth, so warps hold disjoint weights."""
    columns = start + tl.arange(0, WARPS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, None, :]
    # ".cg" bypasses this multiprocessor's L1 cache, which other programs' stores do not update.
    return tl.load(mailbox + tl.arange(0, ROWS)[None, :, None] * PITCH + columns, cache_modifier=".cg")


@triton.jit
def load_weights(
    matrix: tensor,
    start: tensor,
    columns: tensor,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    TRANSPOSED: constexpr,
    WARPS: constexpr,
    DEPTH: constexpr,
) -> tensor:
    """Load the (WARPS, DEPTH, BLOCK) operand for `load_rows`, from a (HEIGHT, WIDTH) matrix or its transpose."""
    inner = start + tl.arange(0, WARPS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, :, None]
    if TRANSPOSED:
        row, column = columns[None, :, :], inner
    else:
        row, column = inner, columns[None, :, :]
    return tl.load(matrix + row * WIDTH + column, (row < HEIGHT) & (column < WIDTH), 0.0)


@triton.jit
def sum_over_warps(sums: tensor) -> tensor:
    """Sum `sums` (WARPS, ROWS, BLOCK) to (ROWS, BLOCK).

    `tl.sum` would replicate the tile in every warp, and each would repeat all the element-wise work that follows.
    Splitting moves an element's terms into one thread instead.
    """
    terms = tl.permute(sums, (1, 2, 0))
    for _ in tl.static_range(3):  # enough for eight warps
        if terms.shape[2] > 1:
            even, odd = tl.split(tl.reshape(terms, (ROWS, sums.shape[2], terms.shape[2] // 2, 2)))
            terms = even + odd
    return tl.reshape(terms, (ROWS, sums.shape[2]))


@triton.jit
def reduce_tile(tile: tensor, valid_mask: tensor, IS_MAX: constexpr) -> tensor:
    """Return the maximum or the sum of each row, (ROWS, 1)."""
    tile = tl.where(valid_mask, tile, float("-inf") if IS_MAX else 0.0)
    return (tl.max(tile, 1) if IS_MAX else tl.sum(tile, 1))[:, None]


@triton.jit
def store_partial_reduction(
    mailbox: tensor, tile: tensor, valid_mask: tensor, PITCH: constexpr, IS_MAX: constexpr
) -> None:
    """Reduce this program's columns, and store the result in its own mailbox column."""
    tl.store(mailbox + tl.arange(0, ROWS)[:, None] * PITCH + tl.program_id(0), reduce_tile(tile, valid_mask, IS_MAX))


@triton.jit
def finish_reduction(
    mailbox: tensor, PITCH: constexpr, GROUP_SIZE: constexpr, SPAN: constexpr, IS_MAX: constexpr
) -> tensor:
    """Return the reduction (ROWS, 1) of whole rows. SPAN is a power of two that is at least GROUP_SIZE."""
    program_ids = tl.arange(0, SPAN)[None, :]
    partial_results = tl.load(
        mailbox + tl.arange(0, ROWS)[:, None] * PITCH + program_ids, program_ids < GROUP_SIZE, cache_modifier=".cg"
    )
    return reduce_tile(partial_results, program_ids < GROUP_SIZE, IS_MAX)
