"""The bookkeeping of the KV cache, in integers alone: the memory behind a page number is the back end's.
`batch` says what a step computes, `pages` who has which page, and `prefix_index` what can be reused."""

from .batch import PAGE, UNLIMITED, Batch, Chunk, Sequence, pages_for
from .pages import CacheLayer, KVCache

__all__ = ["PAGE", "UNLIMITED", "Batch", "CacheLayer", "Chunk", "KVCache", "Sequence", "pages_for"]
