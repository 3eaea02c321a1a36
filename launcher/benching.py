"""The `bench` command."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ..bench.suite import run_suite
from ..bench.workloads import WORKLOADS
from .display import bench_table
from .file_flags import output_file
from .flags import EngineFlags, with_engine_flags

NAMED_WORKLOADS = {workload.name: workload for workload in WORKLOADS}


def register(app: typer.Typer) -> None:
    app.command()(bench)


@with_engine_flags
def bench(
    flags: EngineFlags,
    workload: Annotated[list[str] | None, typer.Option(help=f"Run only these: {', '.join(NAMED_WORKLOADS)}.")] = None,
    baseline: Annotated[bool, typer.Option(help="Also time transformers, and the projections alone.")] = True,
    soak: Annotated[float, typer.Option(min=0, help="Also keep 64 clients on the server for this many seconds.")] = 0,
    out: Annotated[Path | None, output_file("Write the results here, as JSON.")] = None,
) -> None:
    """Time the engine on this machine."""
    if unknown := set(workload or ()) - set(NAMED_WORKLOADS):
        raise typer.BadParameter(f"there is no workload {unknown.pop()}", param_hint="--workload")
    results = run_suite(flags.start, [NAMED_WORKLOADS[name] for name in workload or ()], baseline, soak)
    Console(width=None if sys.stdout.isatty() else 160).print(bench_table(results))
    for part, figures in results.get("soak", {}).items():
        print(f"soak, {part}: {json.dumps(figures)}")
    if out is not None:
        out.write_text(json.dumps(results, indent=2) + "\n")
