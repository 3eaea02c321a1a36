"""The instruction sets that the kernels are written for, and the tile of sums that fits the registers of each."""

from typing import Literal, NamedTuple


class InstructionSet(NamedTuple):
    name: str
    architecture: Literal["x86_64", "arm64"]
    needs: tuple[str, ...]  # These are keys of `torch.cpu.get_capabilities()`.
    llvm_cpu: str
    llvm_features: str
    register_bits: int
    int8_dot: Literal["pmaddubsw", "vnni", "sdot"]  # the instruction that multiplies bytes
    float_rows: int  # A GEMM keeps this many rows of fp32 sums in registers.
    int8_rows: int  # This is even, so that a token's two planes stay together.
    has_amx: bool = False  # AMX takes over the bf16 and int8 products.

    @property
    def wide_lanes(self) -> int:
        """The fp32 lanes of four registers. Their chains of arithmetic run side by side, and hide its latency."""
        return 4 * self.register_bits // 32


_AVX2 = ("avx2", "fma3", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512_f", "avx512_cd", "avx512_dq", "avx512_bw", "avx512_vl")
_AMX = (*_AVX512, "avx512_vnni", "avx512_bf16", "amx_tile", "amx_bf16", "amx_int8")
_AMX_FEATURES = "+avx512vnni,+avx512bf16,+amx-tile,+amx-bf16,+amx-int8"

AVX2 = InstructionSet("avx2", "x86_64", _AVX2, "x86-64-v3", "", 256, "pmaddubsw", 6, 4)
AVX_VNNI = InstructionSet("avx-vnni", "x86_64", (*_AVX2, "avx_vnni"), "x86-64-v3", "+avxvnni", 256, "vnni", 6, 6)
AVX512 = InstructionSet("avx512", "x86_64", _AVX512, "x86-64-v4", "", 512, "pmaddubsw", 12, 4)
AVX512_VNNI = InstructionSet(
    "avx512-vnni", "x86_64", (*_AVX512, "avx512_vnni"), "x86-64-v4", "+avx512vnni", 512, "vnni", 12, 12
)
AMX = InstructionSet("amx", "x86_64", _AMX, "x86-64-v4", _AMX_FEATURES, 512, "vnni", 12, 12, has_amx=True)
NEON = InstructionSet("neon", "arm64", ("neon", "dot", "atomics"), "generic", "+dotprod,+lse", 128, "sdot", 5, 4)

FASTEST_FIRST = (AMX, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, NEON)
