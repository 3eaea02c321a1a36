"""Starting an engine for a command, and setting the interpreter up to run it."""

import atexit
import gc
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from oneread.engine import Engine, EngineConfig, check_at_startup, start_together

SWITCH_SECONDS = 0.0002  # With Python's default, the event loop and the scheduler each wait up to 5 ms for the GIL.
# A full garbage collection comes after this many of the middle generation, where Python's default is 10. With a full
# queue it stops every thread for 15 ms or more, and finds almost nothing. The server also collects after large bodies.
MIDDLE_COLLECTIONS_PER_FULL = 200


def start_engine(config: EngineConfig) -> Engine:
    engine = Engine(**vars(config))
    settle_interpreter()
    return engine


def start_checked_engine(config: EngineConfig) -> Engine:
    """Start an engine for a command whose answers are used. It refuses to start if a kernel is wrong on this device."""
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(start_engine(config))
        if not engine.core.platform.device.is_untested:  # There `Engine` has made the check.
            check_at_startup(engine)
        on_failure.pop_all()
    return engine


def start_checked_engines(config: EngineConfig, others: Sequence[str]) -> list[Engine]:
    """Like `start_checked_engine`, for the config's model and the `others` that share its device."""
    with ExitStack() as on_failure:
        engines = [on_failure.enter_context(engine) for engine in start_together(config, others)]
        settle_interpreter()
        for engine in engines:
            check_at_startup(engine)
        on_failure.pop_all()
    return engines


def settle_interpreter() -> None:
    """Tune the garbage collector and the GIL for low latency, once start-up has made its long-lived objects."""
    # A full collection would walk all of torch's objects, and stop every thread for longer than a prefill takes.
    gc.collect()
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, MIDDLE_COLLECTIONS_PER_FULL)
    if "triton" in sys.modules:  # At exit, Triton 3.9 would list all its frozen objects as leaks.
        atexit.register(gc.unfreeze)
    sys.setswitchinterval(SWITCH_SECONDS)
