"""LLaMA inference in Python: clear to read, fast on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CacheFull, Error

if TYPE_CHECKING:
    from .api import Model, Session, load
    from .exporting import export
    from .logprobs import Logprob
    from .perplexity import Perplexity
    from .sequences import Cache, Entry
    from .stream import Completion, Stream
    from .tracing import Trace

_HOMES = {"Logprob": "logprobs", "Entry": "sequences", "export": "exporting"}  # `api` has the others

__all__ = [
    "Cache",
    "CacheFull",
    "Completion",
    "Entry",
    "Error",
    "Logprob",
    "Model",
    "Perplexity",
    "Session",
    "Stream",
    "Trace",
    "export",
    "load",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line is in charge of Ctrl-C before the slow imports."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES.get(name, 'api')}", __name__), name)
