"""What the Gluon kernels for Hopper share: rings of tiles in shared memory, which some warps fill and others read.

A ring is its slots, and for each a barrier that says it is filled and one that says it is free. Both sides count the
tiles that have gone through it, and that `number` gives a tile's slot and its barriers' phase.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

await_other_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it.


def tiles_of(tensor: Tensor, tile: list[int], swizzled: bool = True) -> TensorDescriptor:
    width = min(tile[-1] * tensor.itemsize, 128) if swizzled else 0
    return TensorDescriptor.from_tensor(tensor, tile, gl.NVMMASharedLayout(width, 8 * tensor.itemsize, len(tile)))


@gluon.constexpr_function
def sums_layout(columns: int, fp8: bool) -> gl.NVMMADistributedLayout:
    """How a warp group holds 64 rows of a product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 if fp8 else 16])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), ARRIVALS)
    return made


@gluon.constexpr_function
def _stacked(count: int, tile: list[int]) -> list[int]:
    return [count, *tile]


@gluon.jit
def slots_for(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, _stacked(COUNT, source.block_type.shape), source.layout)


@gluon.jit
def ring_for(
    source: tma.tensor_descriptor, SLOTS: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    return slots_for(source, SLOTS), barriers(SLOTS, WRITERS), barriers(SLOTS, READERS)


@gluon.jit
def slot_of(ring: gl.tuple, number: gl.tensor) -> gl.shared_memory_descriptor:
    return ring[0].index(number % ring[0].shape[0])


@gluon.jit
def codes_in(
    slot: gl.shared_memory_descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The first half of a 16-bit slot, as a tile of FP8."""
    return slot._reinterpret(gl.float8e4nv, [2, ROWS, COLUMNS], gl.NVMMASharedLayout(COLUMNS, 8, 2)).index(0)


@gluon.jit
def claim_slot(ring: gl.tuple, number: gl.tensor) -> gl.shared_memory_descriptor:
    """Wait until it is free. Returns the barrier on which to report it filled."""
    slots, filled, free = ring
    mbarrier.wait(free.index(number % slots.shape[0]), number // slots.shape[0] & 1 ^ 1)
    return filled.index(number % slots.shape[0])


@gluon.jit
def fetch(ring: gl.tuple, number: gl.tensor, source: tma.tensor_descriptor, row: gl.tensor, column: gl.tensor) -> None:
    filled = claim_slot(ring, number)
    mbarrier.expect(filled, source.block_type.nbytes)
    slot = slot_of(ring, number)
    if source.dtype.primitive_bitwidth < slot.dtype.primitive_bitwidth:
        slot = codes_in(slot, source.block_type.shape[0], source.block_type.shape[1])
    tma.async_copy_global_to_shared(source, [row, column], filled, slot)


@gluon.jit
def await_slot(ring: gl.tuple, number: gl.tensor) -> None:
    slots, filled, _ = ring
    mbarrier.wait(filled.index(number % slots.shape[0]), number // slots.shape[0] & 1)


@gluon.jit
def free_slot(ring: gl.tuple, number: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(number % ring[0].shape[0]))
