"""Every name that version 0.1.0 gave to its users is still there. `names.json` lists them, and more may be added."""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import typer
from prometheus_client.parser import text_string_to_metric_families

import oneread
from oneread.bench.results import Results
from oneread.bench.suite import PARTS
from oneread.bench.workloads import WORKLOADS
from oneread.engine.decisions.controls import CONTROLS
from oneread.launcher.cli import app
from oneread.platforms import cuda, rocm, vendor
from oneread.platforms.kernels import torch_kernels, triton_kernels
from support.requests import TICKET
from support.serving import served

RELEASED = json.loads(Path(__file__).with_name("names.json").read_text())


def key_paths(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, path)
    elif isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}{key}"
            yield from key_paths(child, f"{path}{key}.")


def schema_names(schemas):
    for name, schema in schemas.items():
        yield name
        yield from (f"{name}.{field}" for field in schema.get("properties", {}))


def flags_of(command, words):
    yield words
    for parameter in command.params:
        spellings = (*parameter.opts, *parameter.secondary_opts)
        yield from (f"{words} {spelling}" for spelling in spellings if spelling.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags_of(subcommand, f"{words} {name}")


def python_names():
    yield from oneread.__all__
    yield from (f"control {name}" for name in CONTROLS)
    for method in ("__init__", "system_one", "system_one_async", "close", "__enter__"):
        yield f"Engine.{method}"
        for parameter in list(inspect.signature(getattr(oneread.Engine, method)).parameters.values())[1:]:
            if parameter.kind != parameter.VAR_KEYWORD:
                yield f"Engine.{method} {parameter.name}"


def metric_names(client):
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("oneread_"):
                yield " ".join([family.type, sample.name, *sorted(sample.labels)])
            if "phase" in sample.labels:
                yield f"phase {sample.labels['phase']}"


def server_names(engine):
    with served(engine) as client:
        reply = client.post("/v1/systemone", json=TICKET | {"options": {"return_meta": True}}).raise_for_status()
        api = client.get("/openapi.json").json()
        return {
            "routes": [f"{method} {path}" for path, methods in api["paths"].items() for method in methods],
            "schemas": schema_names(api["components"]["schemas"]),
            "models": key_paths(client.get("/v1/models").json()),
            "meta": key_paths(reply.json()["meta"]),
            "headers": list(reply.headers),
            "phases": [entry.split(";")[0].strip() for entry in reply.headers["Server-Timing"].split(",")],
            "metrics": list(metric_names(client)),
        }


def tuning_names():
    with mock.patch.object(rocm, "Runtime"):
        gfx942 = triton_kernels(rocm.tiles(304), rocm.hip_gemms(304))
    devices = {
        "gfx942": gfx942,
        "hopper": triton_kernels(cuda.hopper_tiles(132), [*cuda.hopper_gemms(132), vendor.BLAS]),
        "ampere": triton_kernels(cuda.portable_tiles(108)),
    }
    for device, kernels in devices.items():
        yield from (f"{device} {gemm.precision}: {gemm.name}" for gemm in kernels.linear.candidates)
    yield vendor.attention_shape(torch.empty(1, 24, 256), SimpleNamespace(keys=torch.empty(4, 1, 256)))


def present_names(engine):
    results = Results.model_json_schema()
    names = server_names(engine) | {
        "python": python_names(),
        "flags": flags_of(typer.main.get_command(app), "oneread"),
        "ops": torch_kernels().sources(),
        "tuning": tuning_names(),
        "workloads": [*(workload.name for workload in WORKLOADS), *(f"part {part}" for part in PARTS)],
        "results": schema_names({"Results": results} | results["$defs"]),
    }
    # A results file does not contain the names of its classes, so only their fields count.
    names["results"] = [name.partition(".")[2] for name in names["results"] if "." in name]
    return {kind: set(found) for kind, found in names.items()}


@pytest.fixture(scope="module")
def present(engine):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    return present_names(engine)


@pytest.mark.parametrize("kind", RELEASED)
def test_no_released_name_is_gone(present, kind):
    assert RELEASED[kind]
    assert sorted(set(RELEASED[kind]) - present[kind]) == []
