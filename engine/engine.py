"""The engine: requests in, answers out."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from ..errors import StartupError, check_choice
from ..kernels_torch.tables import CHUNK
from ..platforms import DtypeName, KernelsName, PlatformName, select_platform
from .card import Card
from .decisions.errors import QuestionError
from .decisions.request import Request
from .families import open_family
from .families.family import Prepared
from .model.checkpoint import Checkpoint
from .model.config import DecoderConfig
from .model.decoder import Decoder, check_fit
from .model.weights import LoadFormat, dummy_weights, stored_weights, with_progress
from .runtime.forest import Logits
from .runtime.runner import Runner
from .runtime.scheduler import Scheduler

MAX_QUESTIONS = 255
MAX_NUM_BATCHED_TOKENS = 4096
LARGEST_SLAB = 32_768  # keeps each of a slab's buffers under 2 GiB, past which ROCm's Triton compiles anew

Response = dict[str, Any]

log = logging.getLogger(__name__)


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
        revision: str | None = None,
        load_format: LoadFormat = "auto",
        max_questions: int = MAX_QUESTIONS,
        max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS,
        enforce_eager: bool = False,
    ) -> None:
        started = time.monotonic()
        _check_settings(load_format, max_questions, max_num_batched_tokens)
        self.platform = select_platform(platform, kernels, dtype)
        self.checkpoint = Checkpoint.open(model, revision)
        self.config = self.checkpoint.parse(DecoderConfig, "config.json")
        check_fit(self.config, self.platform)
        self.family = open_family(self.checkpoint, self.config)
        self.card = Card.of(self.checkpoint, self.family, self.platform, load_format, max_questions)
        self.card.announce()

        place, shapes = self.platform.device.place, self.config.tensor_shapes() | self.family.readout_shapes()
        dummy = load_format == "dummy"
        self.weights = dummy_weights(shapes, place) if dummy else stored_weights(self.checkpoint, shapes, place)
        try:
            readout = self.family.readout(self.weights)
            with with_progress(self.weights, self.config.tensor_shapes()) as weights:
                decoder = Decoder(weights, readout, self.config, self.platform)
            runner = Runner(decoder, self.platform, max_num_batched_tokens, self.platform.is_gpu and not enforce_eager)
        except torch.OutOfMemoryError as error:
            raise StartupError(f"{self.checkpoint.name} does not fit in the free memory of the GPU") from error
        self._scheduler = Scheduler(runner.run, runner.buckets[-1])
        log.info("Ready in %.1f s, with %d graphs captured.", time.monotonic() - started, len(runner.graphs))

    def system_one(
        self,
        *,
        state: Any,
        questions: Mapping[str, Any],
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        assets: Mapping[str, Any] | None = None,
        long_context: bool = False,
    ) -> Response:
        """A failed question comes back in place of its answer. A bad request raises `RequestError`."""
        return self.respond(_body(state, questions, images, videos, assets, long_context))

    async def system_one_async(
        self,
        *,
        state: Any,
        questions: Mapping[str, Any],
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        assets: Mapping[str, Any] | None = None,
        long_context: bool = False,
    ) -> Response:
        """`system_one`, awaitable. Cancelling it drops the work that has not yet run."""
        return await self.respond_async(_body(state, questions, images, videos, assets, long_context))

    def close(self) -> None:
        """Answer what is queued, then free the model's memory."""
        self._scheduler.close()
        if self.platform.is_gpu:
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The command line and the server use the rest. It is not public.

    def respond(self, body: Any, strict: bool = False) -> Response:
        """With `strict`, the first failed question raises, before any work if it can."""
        request, prepared = self._prepare(body, strict)
        future = self._scheduler.submit(prepared.forest)
        try:
            return self._response(request, prepared, future.result(), strict)
        finally:
            future.cancel()  # after an interrupt, nobody waits for the rest

    async def respond_async(self, body: Any, strict: bool = False) -> Response:
        request, prepared = await asyncio.to_thread(self._prepare, body, strict)
        logits = await asyncio.wrap_future(self._scheduler.submit(prepared.forest))
        return self._response(request, prepared, logits, strict)

    def _prepare(self, body: Any, strict: bool) -> tuple[Request, Prepared]:
        request = Request.parse(body, self.card.max_questions)
        if strict:
            _raise_first(request.failures)
        prepared = self.family.prepare(request)
        if strict:
            _raise_first(prepared.failures)
        return request, prepared

    def _response(self, request: Request, prepared: Prepared, logits: Logits, strict: bool) -> Response:
        outcomes = {**request.failures, **prepared.failures, **dict(prepared.answers(logits))}
        if strict:
            _raise_first(outcomes)
        answers = {}
        for name, sent_type in request.types.items():
            outcome = outcomes[name]
            answers[name] = outcome.in_place(sent_type) if isinstance(outcome, QuestionError) else outcome
        usage = {"input_tokens": prepared.tokens, "output_tokens": 0}
        return {"model": self.checkpoint.name, "answers": answers, "usage": usage}


def _body(state: Any, questions: Any, images: Any, videos: Any, assets: Any, long_context: bool) -> dict[str, Any]:
    media = {"images": images, "videos": videos, "assets": assets}
    return {"state": state, "questions": questions, **media, "options": {"long_context": long_context}}


def _raise_first(outcomes: Mapping[str, object]) -> None:
    for name, outcome in outcomes.items():
        if isinstance(outcome, QuestionError):
            outcome.location = ("questions", name)
            raise outcome


def _check_settings(load_format: LoadFormat, max_questions: int, max_num_batched_tokens: int) -> None:
    check_choice("load_format", load_format, LoadFormat)
    if max_questions < 1:
        raise StartupError(f"max_questions must be at least 1, not {max_questions}")
    if max_num_batched_tokens % CHUNK or not CHUNK <= max_num_batched_tokens <= LARGEST_SLAB:
        raise StartupError(
            f"max_num_batched_tokens must be a multiple of {CHUNK} up to {LARGEST_SLAB}, not {max_num_batched_tokens}"
        )
