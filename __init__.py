"""oneread: read the state once, answer up to 255 questions, give the same bits every time."""

from .engine.decisions.errors import RequestError
from .engine.engine import Engine
from .errors import StartupError
from .version import __version__

__all__ = ["Engine", "RequestError", "StartupError", "__version__"]
