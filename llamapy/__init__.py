"""LLaMA inference in Python: clear to read, fast on a CPU."""

from typing import TYPE_CHECKING, Any

from .errors import Error

if TYPE_CHECKING:
    from .api import Completion, Model, Perplexity, Stream, export, load

__all__ = ["Completion", "Error", "Model", "Perplexity", "Stream", "export", "load"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line is in charge of Ctrl-C before the slow imports."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
