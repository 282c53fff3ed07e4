"""LLaMA inference in Python: clear to read, fast on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CacheFull, Error

if TYPE_CHECKING:
    from .analysis.perplexity import Perplexity
    from .analysis.tracing import Trace
    from .api import Model, Session, load
    from .chat.options import ChatOptions
    from .chat.scanner import Event
    from .engine.async_stream import AsyncStream
    from .engine.completion import Completion, ToolCall
    from .engine.editing import Entry, SequenceEditor
    from .engine.stream import Stream
    from .exporting import export
    from .sampling.logprobs import Logprob
    from .sampling.options import Options

_HOMES = {
    "analysis.perplexity": ["Perplexity"],
    "analysis.tracing": ["Trace"],
    "api": ["Model", "Session", "load"],
    "chat.options": ["ChatOptions"],
    "chat.scanner": ["Event"],
    "engine.async_stream": ["AsyncStream"],
    "engine.completion": ["Completion", "ToolCall"],
    "engine.editing": ["Entry", "SequenceEditor"],
    "engine.stream": ["Stream"],
    "exporting": ["export"],
    "sampling.logprobs": ["Logprob"],
    "sampling.options": ["Options"],
}

__all__ = [
    "AsyncStream",
    "CacheFull",
    "ChatOptions",
    "Completion",
    "Entry",
    "Error",
    "Event",
    "Logprob",
    "Model",
    "Options",
    "Perplexity",
    "SequenceEditor",
    "Session",
    "Stream",
    "ToolCall",
    "Trace",
    "export",
    "load",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line is in charge of Ctrl-C before the slow imports."""
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
