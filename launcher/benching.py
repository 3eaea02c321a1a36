"""The `bench` command, with its subcommands `model`, `formats`, `server`, `table` and `report`."""

import json
from collections.abc import Collection
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer
from typer.core import TyperGroup

from oneread.bench import remote, suite, tables
from oneread.bench.client import DEFAULT_MODEL, Server
from oneread.bench.figures import gather
from oneread.bench.formats import DEFAULT_WORKLOADS, ratios, result_path, time_formats
from oneread.bench.report import markdown
from oneread.bench.results import Results
from oneread.bench.run_info import RunInfo
from oneread.bench.startup import STARTS
from oneread.bench.under_load import ARRIVALS, TWO_MODELS
from oneread.bench.workloads import WORKLOADS, Workload
from oneread.engine import WEIGHT_FORMATS, EngineConfig
from oneread.server import access_log

from .file_flags import output_file
from .flags import with_engine_flags
from .outputs import results_output
from .starting import start_checked_engines, start_engine
from .tables.benching import ask_started

WORKLOAD_NAMES = tuple(workload.name for workload in WORKLOADS)


def _some_of(names: Collection[str]) -> Any:
    """An option that takes any of these names, separated by commas or by repeating the option."""

    def split(values: list[str] | None) -> list[str]:
        chosen = [name.strip() for value in values or () for name in value.split(",")]
        if unknown := [name for name in chosen if name not in names]:
            raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(names)}")
        return chosen

    return typer.Option(help=f"Run only these, with commas between: {', '.join(names)}.", callback=split)


Workloads = Annotated[list[str] | None, _some_of(WORKLOAD_NAMES)]
Out = Annotated[Path | None, output_file("Write the results here as they come, in JSON.")]
NAME_HELP = "What the report calls this run."


class _BenchGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Insert the subcommand if it was left out: `server` where there is a --url, and otherwise `model`."""
        if args and args[0] not in (*self.commands, "--help"):
            has_url = any(argument.partition("=")[0] == "--url" for argument in args)
            args = ["server" if has_url else "model", *args]
        return super().parse_args(ctx, args)


def register(app: typer.Typer) -> None:
    text = "Time a model (bench MODEL) or any server (bench --url URL), or compare results (bench report FILES)."
    bench = typer.Typer(cls=_BenchGroup, help=text, no_args_is_help=True)
    for command in (model, formats, server, table, report):
        bench.command()(command)
    app.add_typer(bench, name="bench")


@with_engine_flags
def model(
    config: EngineConfig,
    workload: Workloads = None,
    part: Annotated[list[str] | None, _some_of(suite.PARTS)] = None,
    soak: Annotated[float, typer.Option(min=0, help="Also keep 64 clients on the server for this many seconds.")] = 0,
    arrivals: Annotated[int, typer.Option(min=1, help="Short requests in each load part, at 5 a second.")] = ARRIVALS,
    starts: Annotated[int, typer.Option(min=1, help="First and second starts that the part startup times.")] = STARTS,
    rows: Annotated[int, typer.Option(min=1, help="Rows in the part table.")] = tables.ROWS,
    small_model: Annotated[str | None, typer.Option(help="The second model of the part load-two-models.")] = None,
    name: Annotated[str, typer.Option(help=NAME_HELP)] = "oneread",
    commit: Annotated[str | None, typer.Option(help="The commit to record, for a copy with no git checkout.")] = None,
    out: Out = None,
) -> None:
    """Time the engine on this machine."""
    if "soak" in (part or ()) and not soak:
        raise typer.BadParameter("the soak needs its length: pass --soak SECONDS", param_hint="--part")
    if TWO_MODELS.name in (part or ()) and not small_model:
        raise typer.BadParameter(f"{TWO_MODELS.name} needs a second model: pass --small-model", param_hint="--part")
    if small_model:
        config.check_suits_several_models()
    if out:
        results_output(out).check()
    run_info = RunInfo(name, commit, out)
    start = partial(start_engine, config)
    time_table = partial(tables.time_table, ask_started, rows=rows) if "table" in (part or ()) else None
    start_pair = partial(start_checked_engines, config, [small_model]) if small_model else None
    with access_log.discarding_lines():  # Thousands of them would bury the figures.
        results = suite.run_suite(
            start, _workloads(workload), part or (), soak, run_info, arrivals, starts, time_table, start_pair
        )
    print(markdown([results]), end="")


@with_engine_flags
def formats(
    config: EngineConfig,
    workload: Workloads = None,
    commit: Annotated[str | None, typer.Option(help="The commit to record, for a copy with no git checkout.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Write each format's results in this folder.", exists=True, file_okay=False)
    ] = None,
) -> None:
    """Time a model's shape with random weights in bf16, and packed in INT4, NVFP4 and FP8."""
    if config.quantization or config.weights != "auto":
        raise typer.BadParameter("this command chooses the weights' form, so leave out --quantization and --weights")
    for format in WEIGHT_FORMATS:
        if path := result_path(out, format):
            results_output(path).check()
    chosen = _workloads(workload) or DEFAULT_WORKLOADS
    print(ratios(time_formats(start_engine, config, chosen, RunInfo(commit=commit, out=out))), end="")


def server(
    url: Annotated[str, typer.Option(help="Where the server is, such as http://127.0.0.1:8899.")],
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token, and never recorded.")] = None,
    model: Annotated[str, typer.Option(help="The model that requests ask for.")] = DEFAULT_MODEL,
    device: Annotated[str, typer.Option(help="The server's GPU, for the record.")] = "unknown device",
    workload: Workloads = None,
    part: Annotated[list[str] | None, _some_of(remote.PARTS)] = None,
    name: Annotated[str | None, typer.Option(help=NAME_HELP, show_default="the host")] = None,
    out: Out = None,
) -> None:
    """Time any System One server."""
    if any(chosen.thoughts for chosen in _workloads(workload)):
        raise typer.BadParameter("thoughts are timed token by token, inside the engine", param_hint="--workload")
    try:
        target = Server(url, api_key, model)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if out:
        results_output(out).check()
    run_info = RunInfo(name or urlsplit(url).netloc, out=out)
    print(markdown([remote.run_remote(target, device, _workloads(workload), part or (), run_info)]), end="")


def table(
    rows: Annotated[
        list[int] | None, typer.Option(min=1, help="A table's rows. Repeatable.", show_default="100000 and 1000000")
    ] = None,
) -> None:
    """Measure the memory and the CPU time that a CSV file takes, with no model."""
    for count in rows or tables.MEMORY_ROWS:
        print(json.dumps(tables.measure_without_model(ask_started, count)), flush=True)


def report(
    files: Annotated[list[Path], typer.Argument(help="Results, from --out.", exists=True, dir_okay=False)],
    charts: Annotated[
        Path | None, typer.Option(help="Draw a chart for each model in this folder.", exists=True, file_okay=False)
    ] = None,
) -> None:
    """Put results side by side, with published figures, in Markdown."""
    try:
        runs = [Results.read(file) for file in files]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="FILES") from error
    if charts and not find_spec("matplotlib"):
        raise typer.BadParameter("charts need matplotlib, which is in the bench extra", param_hint="--charts")
    print(markdown(runs), end="")
    if charts:
        from oneread.bench.charts import draw_charts

        for path in draw_charts(gather(runs), charts):
            typer.echo(f"Drew {path}", err=True)


def _workloads(names: list[str] | None) -> list[Workload]:
    return [workload for workload in WORKLOADS if workload.name in (names or ())]
