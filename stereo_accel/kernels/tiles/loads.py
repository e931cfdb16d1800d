"""A load that Triton's own would make slow."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_without_conversion(pointers: tl.tensor) -> tl.tensor:
    """Read constant float32 data straight into the threads that use it.

    `tl.load` would choose a layout of its own and pass the tile through shared memory, with
    barriers. The interpreter has no inline PTX.
    """
    if INTERPRETED:
        return tl.load(pointers)
    else:
        load: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
        return tl.inline_asm_elementwise(load, "=f,l", [pointers], tl.float32, is_pure=True, pack=1)
