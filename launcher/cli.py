"""The commands."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ..bench.suite import run_suite
from ..bench.workloads import WORKLOADS
from ..engine.decisions.errors import RequestError
from ..engine.decisions.request import Request
from ..engine.decisions.values import parse_json
from ..errors import StartupError
from ..server import serving
from .display import answers_table, bench_table
from .flags import EngineFlags, with_engine_flags

NAMED_WORKLOADS = {workload.name: workload for workload in WORKLOADS}

app = typer.Typer(
    help="Answer typed questions about a state, with a decision model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@with_engine_flags
def serve(
    flags: EngineFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8899,
) -> None:
    """Serve POST /v1/systemone."""
    with serving.bind(host, port) as listener, flags.start() as engine:
        serving.serve(engine, listener)


@app.command()
@with_engine_flags
def ask(
    flags: EngineFlags,
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="A request as JSON, or - for standard input.")],
) -> None:
    """Answer one request, with no server. Prints a table on a terminal, and JSON elsewhere."""
    body = parse_json(file.read())
    Request.parse(body, flags.max_questions)  # refuse a bad file before the model loads
    with flags.start() as engine:
        response = engine.respond(body, folder=Path())
    if sys.stdout.isatty():
        Console().print(answers_table(response))
    else:
        print(json.dumps(response, indent=2))
    if any("error" in answer for answer in response["answers"].values()):
        raise typer.Exit(1)


@app.command()
@with_engine_flags
def bench(
    flags: EngineFlags,
    workload: Annotated[list[str] | None, typer.Option(help=f"Run only these: {', '.join(NAMED_WORKLOADS)}.")] = None,
    baseline: Annotated[bool, typer.Option(help="Also time transformers, and the projections alone.")] = True,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Write the results here, as JSON.")] = None,
) -> None:
    """Time the engine on this machine."""
    if out is not None and not out.parent.is_dir():
        raise typer.BadParameter(f"{out.parent} is not a folder", param_hint="--out")
    if unknown := set(workload or ()) - set(NAMED_WORKLOADS):
        raise typer.BadParameter(f"there is no workload {unknown.pop()}", param_hint="--workload")
    results = run_suite(flags.start, [NAMED_WORKLOADS[name] for name in workload or ()], baseline)
    Console(width=None if sys.stdout.isatty() else 160).print(bench_table(results))
    if out is not None:
        out.write_text(json.dumps(results, indent=2) + "\n")


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("oneread").setLevel(logging.INFO)
    try:
        app(prog_name="oneread")
    except (StartupError, RequestError) as error:
        sys.exit(f"oneread: {error}")
