"""`Engine`, the public Python interface. `EngineCore` does the work."""

import asyncio
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, Unpack, cast

from oneread.platforms import DtypeName, KernelsName, PlatformName, Quantization

from .checks.startup import check_at_startup
from .config import EngineConfig
from .decisions.caller import BATCH_PRIORITY, DEFAULT_PRIORITY
from .decisions.controls import CONTROLS, Controls
from .decisions.python_values import to_plain
from .decisions.responses import FailedRequest, Response
from .many import respond_to_each
from .model.footprint import WeightsName
from .model.weights import LoadFormat
from .starting import start_cores

WORKING_FOLDER = Path()  # A relative path to a file starts here.


class Engine:
    """Answers typed questions about a state. `model` is a Hugging Face id or a folder.

    The keywords mirror the flags of `oneread serve`. Calls are thread-safe, and concurrent ones are batched.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        platform: PlatformName = "auto",
        kernels: KernelsName = "auto",
        dtype: DtypeName = "auto",
        quantization: Quantization | None = None,
        weights: WeightsName = "auto",
        revision: str | None = None,
        load_format: LoadFormat = "auto",
        max_questions: int = EngineConfig.max_questions,
        max_request_tokens: int = EngineConfig.max_request_tokens,
        max_num_batched_tokens: int = EngineConfig.max_num_batched_tokens,
        max_thoughts: int = EngineConfig.max_thoughts,
        max_think_budget: int = EngineConfig.max_think_budget,
        media_workers: int = EngineConfig.media_workers,
        gpu_memory_utilization: float | None = None,
        state_cache_gib: float | None = None,
        answer_cache_mib: int = EngineConfig.answer_cache_mib,
        enforce_eager: bool = False,
        deterministic: bool = True,
        tensor_parallel_size: int = 1,
        tune: bool = True,
    ) -> None:
        config = EngineConfig.parse(
            model=model,
            platform=platform,
            kernels=kernels,
            dtype=dtype,
            quantization=quantization,
            weights=weights,
            revision=revision,
            load_format=load_format,
            max_questions=max_questions,
            max_request_tokens=max_request_tokens,
            max_num_batched_tokens=max_num_batched_tokens,
            max_thoughts=max_thoughts,
            max_think_budget=max_think_budget,
            media_workers=media_workers,
            gpu_memory_utilization=gpu_memory_utilization,
            state_cache_gib=state_cache_gib,
            answer_cache_mib=answer_cache_mib,
            enforce_eager=enforce_eager,
            deterministic=deterministic,
            tensor_parallel_size=tensor_parallel_size,
            tune=tune,
        )
        [self.core] = start_cores(config)  # for the server and the command line; it is not public
        if self.core.platform.device.is_untested:
            with ExitStack() as on_failure:
                on_failure.callback(self.close)
                check_at_startup(self)
                on_failure.pop_all()

    def system_one(
        self,
        *,
        state: Any,
        questions: Mapping[str, Any],
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        assets: Mapping[str, Any] | None = None,
        long_context: bool = False,
        priority: int = DEFAULT_PRIORITY,
        **controls: Unpack[Controls],
    ) -> Response:
        """A failed question comes back in place of its answer. A bad request raises `RequestError`.

        Among concurrent calls, a lower `priority` goes first. The `controls` are StartLux's request fields, such as
        `think_mode` and `allow_none`.
        """
        body = _asking(questions, long_context, priority, controls) | _about(state, images, videos, assets)
        return cast(Response, self.core.respond(body, media_root=WORKING_FOLDER))

    async def system_one_async(
        self,
        *,
        state: Any,
        questions: Mapping[str, Any],
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        assets: Mapping[str, Any] | None = None,
        long_context: bool = False,
        priority: int = DEFAULT_PRIORITY,
        **controls: Unpack[Controls],
    ) -> Response:
        """`system_one`, awaitable. Cancelling it drops the work that has not yet run, and ends its thoughts."""
        body = _asking(questions, long_context, priority, controls) | _about(state, images, videos, assets)
        return cast(Response, await asyncio.wrap_future(self.core.prepare_and_submit(body, media_root=WORKING_FOLDER)))

    def system_one_many(
        self,
        states: Iterable[Any],
        *,
        questions: Mapping[str, Any],
        long_context: bool = False,
        priority: int = BATCH_PRIORITY,
        **controls: Unpack[Controls],
    ) -> Generator[Response | FailedRequest, None, None]:
        """Ask the same questions about each state, or each row of a DataFrame, and yield the responses in order.

        A bad state's error takes the place of its response. A bad question raises `RequestError` at once. To give a
        state its own pictures, wrap it in `WithMedia`. Closing the generator drops the work that has not yet run.
        """
        responses = respond_to_each(self.core, states, _asking(questions, long_context, priority, controls))
        return cast(Generator[Response | FailedRequest, None, None], responses)

    def close(self) -> None:
        """Answer the calls in flight, through all their rounds, then free the model's memory."""
        self.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def start_together(config: EngineConfig, others: Sequence[str]) -> list[Engine]:
    """Start the config's model and the `others` on one device, where they take turns. This is not public."""
    engines = []
    for core in start_cores(config, others):
        engines.append(Engine.__new__(Engine))
        engines[-1].core = core
    return engines


def _asking(questions: Any, long_context: bool, priority: int, controls: Controls) -> dict[str, Any]:
    """The fields of a body that say what is asked, and how."""
    if unknown := [name for name in controls if name not in CONTROLS]:
        raise TypeError(f"system_one() got an unexpected keyword argument {unknown[0]!r}")
    fields = {"questions": questions, "options": {"long_context": long_context}, "priority": priority, **controls}
    return {name: to_plain(value, name) for name, value in fields.items()}


def _about(state: Any, images: Any, videos: Any, assets: Any) -> dict[str, Any]:
    return {"state": to_plain(state, "state"), "images": images, "videos": videos, "assets": assets}
