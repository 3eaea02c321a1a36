"""The commands."""

import logging
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..engine.checks.startup import check_at_startup
from ..engine.decisions.errors import RequestError
from ..engine.engine import Engine, check_ranks
from ..errors import StartupError
from ..server import serving
from ..server.local import one_engine
from ..server.replicas.deploying import replicas
from ..server.settings import Settings
from . import benching, checking, tuning
from .asking import ask_many, ask_one, extension
from .devices import choose_devices
from .file_flags import input_file, output_file
from .flags import EngineFlags, settle_interpreter, with_engine_flags
from .foreign_flags import without_foreign_flags
from .request_files import SUFFIXES

LogLevel = Literal["debug", "info", "warning", "error"]

app = typer.Typer(
    help="Answer typed questions about a state, with a decision model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _server_flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Server", **more)


@app.command()
@with_engine_flags
def serve(
    flags: EngineFlags,
    host: Annotated[str, _server_flag("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _server_flag("0 takes any free port.", min=0, max=65535)] = 8899,
    api_key: Annotated[list[str] | None, _server_flag("Require a key. Repeatable.", envvar="ONEREAD_API_KEY")] = None,
    served_model_name: Annotated[str | None, _server_flag("The name that responses give.")] = None,
    max_queue: Annotated[int, _server_flag("Most requests in hand.", min=1)] = Settings.max_queue,
    max_queued_tokens: Annotated[int, _server_flag("Most tokens in hand.", min=1)] = Settings.max_queued_tokens,
    max_request_bytes: Annotated[int, _server_flag("Largest body.", min=1)] = Settings.max_request_bytes,
    forward_timeout_seconds: Annotated[
        float, _server_flag("A step that takes longer fails /health/live.", min=0)
    ] = Settings.forward_timeout_seconds,
    shutdown_grace_seconds: Annotated[
        int, _server_flag("How long SIGTERM waits for the requests in hand.", min=0)
    ] = Settings.shutdown_grace_seconds,
    data_parallel_size: Annotated[
        int | None, _server_flag("Replicas, each with GPUs of its own.", "--data-parallel-size", "-dp", min=1)
    ] = None,
    device_ids: Annotated[str | None, _server_flag("The GPUs to use, as in 0,1.")] = None,
    ray_address: Annotated[str | None, _server_flag("Run the replicas on this Ray cluster: HOST:PORT or auto.")] = None,
    log_level: Annotated[LogLevel, _server_flag("debug logs a line for each request.")] = "info",
    verbose: Annotated[bool, _server_flag("--log-level debug.", "-v")] = False,
) -> None:
    """Serve POST /v1/systemone, and a playground at /."""
    keys = [key.strip() for key in api_key or ()]
    if "" in keys:
        raise typer.BadParameter("a key may not be blank", param_hint="--api-key")
    logging.getLogger("oneread").setLevel("DEBUG" if verbose else log_level.upper())
    limits = max_queue, max_queued_tokens, max_request_bytes, forward_timeout_seconds, shutdown_grace_seconds
    settings, start = Settings(keys, served_model_name, *limits), partial(_start_checked, flags)
    check_ranks(ranks := flags.tensor_parallel_size)
    count = choose_devices(data_parallel_size, device_ids, ray_address, ranks)
    if count == 1 and ray_address is None:
        serving.serve(one_engine(start, settings), host, port, settings)
    else:
        settle_interpreter()
        fleet = replicas(start, settings, count, ray_address, flags.platform, flags.deterministic, ranks)
        serving.serve(fleet, host, port, settings)


def _start_checked(flags: EngineFlags) -> Engine:
    with ExitStack() as on_failure:
        check_at_startup(engine := on_failure.enter_context(flags.start()))
        on_failure.pop_all()
    return engine


@app.command()
@with_engine_flags
def ask(
    flags: EngineFlags,
    file: Annotated[
        Path,
        typer.Argument(help="A request (.json, or -), or many (.jsonl).", exists=True, dir_okay=False, allow_dash=True),
    ],
    image: Annotated[list[Path] | None, input_file("Add an image. Repeatable.")] = None,
    video: Annotated[list[Path] | None, input_file("Add a video. Repeatable.")] = None,
    long_context: Annotated[bool, typer.Option("--long-context", help="Lift a question's token limit.")] = False,
    out: Annotated[Path | None, output_file("Write the answers here. An unfinished .jsonl is carried on.")] = None,
    draw: Annotated[Path | None, output_file("Write the image or video here, with its boxes drawn.")] = None,
) -> None:
    """Answer requests with no server. Prints a table on a terminal, and JSON elsewhere."""
    inputs = {path.resolve() for path in (file, *(image or ()), *(video or ()))}
    for hint, target in (("--out", out), ("--draw", draw)):
        if target and target.resolve() in inputs:
            raise typer.BadParameter(f"{target} is one of the inputs", param_hint=hint)
    extend, many = extension(image or (), video or (), long_context), file.suffix.lower() in SUFFIXES
    if many and draw:
        raise typer.BadParameter("it takes one request, not a file of many", param_hint="--draw")
    if not (ask_many(flags, file, extend, out) if many else ask_one(flags, file, extend, out, draw)):
        raise typer.Exit(1)


checking.register(app)
app.command()(tuning.tune)
benching.register(app)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("oneread").setLevel(logging.INFO)
    try:
        app(without_foreign_flags(sys.argv[1:]) if sys.argv[1:2] == ["serve"] else sys.argv[1:], prog_name="oneread")
    except (StartupError, RequestError, OSError) as error:
        sys.exit(f"oneread: {error}")
