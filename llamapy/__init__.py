"""LLaMA inference in Python: clear to read, fast on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CacheFull, Error

if TYPE_CHECKING:
    from .analysis.perplexity import Perplexity
    from .analysis.tracing import Trace
    from .api import Model, Session, load
    from .engine.editing import Entry, SequenceEditor
    from .engine.stream import Completion, Stream
    from .exporting import export
    from .sampling.logprobs import Logprob

_HOMES = {"Logprob": "sampling.logprobs", "Entry": "engine.editing", "export": "exporting"}
_HOMES |= {"Perplexity": "analysis.perplexity", "Trace": "analysis.tracing"}  # `api` has the others

__all__ = [
    "CacheFull",
    "Completion",
    "Entry",
    "Error",
    "Logprob",
    "Model",
    "Perplexity",
    "SequenceEditor",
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
