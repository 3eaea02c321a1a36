"""The tiles of the hand-written Hopper GEMM that tuning chooses among."""

from functools import partial

from oneread.errors import StartupError
from oneread.ops.types import CODE_BITS

from .gemms import Candidate

# A tile is named as in tuning tables. There are many sizes, because filling a whole number of waves matters more than a
# tile's size.
INT8_TILES = """
    16x96, 16x128, 16x144, 16x80 split, 64x32, 64x48, 64x64, 64x96, 64x128, 64x80 split,
    128x64, 128x80, 128x96, 128x128, 128x160, 128x192, 128x80 split, 128x128 shared, 128x144 shared, 128x256 shared,
    192x80 split, 192x160 split, 192x112 shared, 192x128 shared, 192x144 shared, 192x160 shared,
    256x128, 256x80 split, 256x160 split, 256x80 shared, 256x112 shared, 256x128 shared, 256x144 shared,
    256x160 shared, 256x176 shared, 256x192 shared, 384x128 shared,
    192x128 swapped shared, 192x192 swapped shared, 192x256 swapped shared, 256x128 swapped shared
"""
BF16_TILES = """
    16x16, 16x48, 32x16, 32x32, 64x32, 64x48, 64x64, 64x96, 64x128,
    128x48, 128x64, 128x80, 128x96, 128x128, 128x160, 128x192, 128x224, 128x256, 128x256 shared, 192x112 shared,
    256x80 shared, 256x112 shared, 256x128 shared, 256x144 shared, 256x160 shared, 256x176 shared, 256x192 shared,
    128x128 swapped, 192x128 swapped, 192x192 swapped shared, 192x256 swapped shared, 256x128 swapped shared
"""
PACKED_TILES = """
    16x64 mma, 16x128 mma, 16x192 mma, 64x64 swapped, 64x128 swapped, 64x192 swapped,
    128x64 swapped, 128x128 swapped, 128x192 swapped, 192x128 swapped, 192x192 swapped, 256x128 swapped shared
"""


def hopper_gemms(processors: int) -> list[Candidate]:
    """Return a candidate for each tile of the CUDA GEMM, in each precision."""
    try:
        from oneread.kernels_cuda import compiler
        from oneread.kernels_cuda.gemm import Gemm
        from oneread.kernels_cuda.gemm_cost import estimated_cycles
        from oneread.kernels_cuda.gemm_source import Tile

        compiler.version()
    except (ImportError, RuntimeError) as error:
        raise StartupError(
            f"the CUDA kernels need NVRTC, which does not load ({error}). Install oneread[cuda]."
        ) from error
    candidates = []
    for precision, names in ({"int8": INT8_TILES, "bf16": BF16_TILES} | dict.fromkeys(CODE_BITS, PACKED_TILES)).items():
        for tile in map(Tile.named, names.split(",")):
            gemm = Gemm(tile, precision)
            estimate = partial(estimated_cycles, tile, precision, processors)
            candidates.append(
                Candidate("cuda", tile.name, precision, gemm, gemm.suits, gemm.precompile, estimate=estimate)
            )
    return candidates
