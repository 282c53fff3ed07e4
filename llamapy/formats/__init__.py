"""Model files. Each reader gives a `Checkpoint`, with one set of names and one RoPE pairing."""

from .checkpoint import Checkpoint, StoredTensor
from .locate import open_checkpoint

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint"]
