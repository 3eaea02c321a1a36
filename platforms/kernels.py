"""Builds the torch, CPU and Triton kernel sets, by binding each op of `ops.interface` to a function."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from oneread.errors import StartupError
from oneread.kernels_cpu.instruction_sets import InstructionSet
from oneread.kernels_torch import attention, conv, delta_rule, experts, int8, linear, norm, pages, readout, rope, sample
from oneread.kernels_triton.tiles import Tiles
from oneread.ops.interface import Gemm, Kernels, from_source
from oneread.ops.types import CODE_BITS, Epilogue

from .expert_gemms import ExpertGemms
from .gemms import IN_SCRATCH, Candidate, Gemms, GemmShape
from .tuned_ops import with_alternatives
from .tuning_table import TuningTable


def torch_kernels() -> Kernels:
    return Kernels(
        linear=from_source("torch", linear.linear),
        add_sums=from_source("torch", linear.add_sums),
        layer_norm=from_source("torch", norm.layer_norm),
        rms_norm=from_source("torch", norm.rms_norm),
        gated_norm=from_source("torch", norm.gated_norm),
        quantise=from_source("torch", int8.quantise),
        rms_norm_int8=from_source("torch", int8.rms_norm_int8),
        gated_norm_int8=from_source("torch", int8.gated_norm_int8),
        rope=from_source("torch", rope.rope),
        move_pages=from_source("torch", pages.move_pages),
        attention=from_source("torch", attention.attention),
        conv=from_source("torch", conv.conv),
        delta_rule=from_source("torch", delta_rule.delta_rule),
        readout=from_source("torch", readout.readout),
        attention_step=from_source("torch", attention.attention_step),
        delta_step=from_source("torch", delta_rule.delta_step),
        sample=from_source("torch", sample.sample),
        route=from_source("torch", experts.route),
        expert_linear=from_source("torch", experts.expert_linear),
        add_experts=from_source("torch", experts.add_experts),
    )


def cpu_kernels(isa: InstructionSet) -> Kernels:
    """Return the CPU kernels. The few ops that take little time, and treat each row alone, stay in torch."""
    # The import is here so that a GPU's process does not load a second LLVM beside Triton's.
    from oneread.kernels_cpu import attention, conv, delta_rule, experts, int8, linear, norm, pages, rope

    bound = partial(from_source, f"cpu-{isa.name}", isa=isa)
    return replace(
        torch_kernels(),
        linear=bound(linear.linear),
        layer_norm=bound(norm.layer_norm),
        rms_norm=bound(norm.rms_norm),
        gated_norm=bound(norm.gated_norm),
        quantise=bound(int8.quantise),
        rms_norm_int8=bound(int8.rms_norm_int8),
        gated_norm_int8=bound(int8.gated_norm_int8),
        rope=bound(rope.rope),
        move_pages=bound(pages.move_pages),
        attention=bound(attention.attention),
        conv=bound(conv.conv),
        delta_rule=bound(delta_rule.delta_rule),
        attention_step=bound(attention.attention_step),
        delta_step=bound(delta_rule.delta_step),
        expert_linear=bound(experts.expert_linear),
    )


def triton_kernels(tiles: Tiles, more_gemms: Sequence[Candidate] = (), table: TuningTable | None = None) -> Kernels:
    """Return the Triton kernels with these tiles. `table` chooses among all the GEMMs, and the alternatives."""
    try:  # The import is here so that the CPU path runs where Triton is not installed.
        from oneread.kernels_triton import (
            attention,
            attention_step,
            conv,
            delta_recurrent,
            delta_rule,
            delta_step,
            experts,
            int8,
            linear,
            norm,
            packed,
            pages,
            readout,
            rope,
            routing,
            sample,
            side_linear,
            sums,
        )
    except ImportError as error:
        raise StartupError(
            f"the Triton kernels cannot be imported ({error}). Install the triton package that goes with this build "
            "of torch, or pass --kernels torch for the slow reference kernels."
        ) from error
    tiles.set_up_compiler()
    gemms = []
    for precision, choices in (("bf16", tiles.gemm), ("int8", tiles.int8_gemm)):
        gemms.append(Candidate("triton", "by estimate", precision, partial(linear.linear, tiles=choices)))
        for tile in choices.candidates:
            alone = partial(linear.linear, tiles=replace(choices, candidates=(tile,)))
            gemms.append(Candidate("triton", tile.name, precision, alone, max_rows=tile.max_rows))

    def bf16_gemm(epilogue: Epilogue, rows: int, columns: int, depth: int) -> Gemm:
        return tuned_linear.choose(GemmShape("bf16", epilogue, columns, depth), rows).run

    for precision in CODE_BITS:
        for name, gemm in (("by estimate", packed.linear), (IN_SCRATCH, packed.linear_in_scratch)):
            gemms.append(Candidate("triton", name, precision, partial(gemm, tiles=tiles, bf16_gemm=bf16_gemm)))
        for tile in tiles.packed_gemm.candidates:
            alone = partial(packed.linear_in_registers, tiles=replace(tiles.packed_gemm, candidates=(tile,)))
            gemms.append(Candidate("triton", tile.name, precision, alone, max_rows=tile.max_rows))
    chunked = from_source(
        "triton", delta_rule.delta_rule, solve=tiles.solve, scan=tiles.scan, short_leaf=tiles.short_leaf
    )
    table = table or TuningTable(device="")
    tuned_linear = Gemms([*gemms, *more_gemms], table)
    kernels = Kernels(
        linear=tuned_linear,
        add_sums=from_source("triton", sums.add_sums, launch=tiles.rowwise),
        layer_norm=from_source("triton", norm.layer_norm, launch=tiles.rowwise),
        rms_norm=from_source("triton", norm.rms_norm, launch=tiles.rowwise),
        gated_norm=from_source("triton", norm.gated_norm, launch=tiles.rowwise),
        quantise=from_source("triton", int8.quantise, launch=tiles.quantise),
        rms_norm_int8=from_source("triton", int8.rms_norm_int8, launch=tiles.rms_norm_int8),
        gated_norm_int8=from_source("triton", int8.gated_norm_int8, launch=tiles.gated_norm_int8),
        rope=from_source("triton", rope.rope, launch=tiles.rowwise),
        move_pages=from_source("triton", pages.move_pages, launch=tiles.rowwise),
        attention=from_source("triton", attention.attention, tiles=tiles.attention),
        conv=from_source("triton", conv.conv, launch=tiles.rowwise),
        delta_rule=chunked if tiles.solve else from_source("triton", delta_recurrent.delta_rule, tile=tiles.scan),
        readout=from_source("triton", readout.readout, launch=tiles.rowwise),
        attention_step=from_source("triton", attention_step.attention_step, tile=tiles.attention_step),
        delta_step=from_source("triton", delta_step.delta_step, launch=tiles.rowwise),
        sample=from_source("triton", sample.sample, launch=tiles.rowwise),
        route=from_source("triton", routing.route, launch=tiles.rowwise),
        expert_linear=ExpertGemms(experts.expert_linear, tiles.expert_gemm),
        add_experts=from_source("triton", routing.add_experts, launch=tiles.rowwise),
        side_linear=partial(side_linear.side_linear, tile=tiles.side_gemm) if tiles.side_gemm else None,
    )
    return with_alternatives(kernels, tiles.alternatives, table)
