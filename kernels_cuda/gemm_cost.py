"""An estimate of the CUDA GEMM's time, by which tuning leaves out the hopeless tiles. It was fitted on an H100."""

from math import ceil
from types import MappingProxyType

from oneread.ops.types import CODE_BITS

from .gemm_source import SPARED_ROWS, Tile

# Times are in cycles. A slice is the 32 bytes of K that one wgmma takes, and a block is 64 rows of its first operand.
DECODING = MappingProxyType({"int4": 20, "fp8": 28, "nvfp4": 52})  # for a slice of a block
LAUNCH = 5000
CLUSTER_LAUNCH = 2000
SHARING = 0.98  # Blocks that share x read less from L2, which leaves more power for the products.
JOINING = 4000  # for the halves of a split tile
MEMORY_BYTES = 1900  # in a cycle
# Idle SMs leave their share of power and bandwidth to the others, so a partial wave gets back this much of its waste.
SLACK = 0.4


def estimated_cycles(tile: Tile, precision: str, processors: int, rows: int, columns: int, depth: int) -> float:
    row_tiles = ceil(rows / tile.rows)
    waves = row_tiles * ceil(columns / (tile.sharers * tile.columns)) * tile.sharers * tile.split / processors
    width = max(rows / row_tiles, tile.rows - SPARED_ROWS + 8) if tile.swapped else tile.columns
    slices = depth / (32 if precision == "int8" else 16)
    weight_share = CODE_BITS.get(precision, 16) / 16
    loaded_rows = tile.rows + tile.columns * weight_share

    # A slice is bound by the tensor cores, by shared memory or by L2. Decoding overlaps the products only in part.
    multiplying = tile.all_blocks * width / 2
    reading = (tile.all_blocks * (64 * weight_share + width) + loaded_rows) / 4
    decoding = tile.all_blocks * DECODING.get(precision, 0) + 0.75 * multiplying
    each_slice = max(multiplying, reading, 0.7 * loaded_rows * min(waves, 1), decoding)
    each_slice *= SHARING ** (tile.sharers - 1)

    each_tile = each_slice * slices / tile.split + 16 * tile.all_blocks * tile.width + JOINING * (tile.split - 1)
    computing = each_tile * (ceil(waves) - SLACK * (ceil(waves) - waves))
    streaming = 32 * slices * columns * weight_share / MEMORY_BYTES
    return float(LAUNCH + CLUSTER_LAUNCH * (tile.sharers - 1) + (computing**4 + streaming**4) ** 0.25)
