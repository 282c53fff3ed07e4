"""The bookkeeping of the KV cache, in integers alone: the memory behind a page number is the back end's.
`batch` says what a step computes, `group` who has which page, `prefix_index` what can be reused, and `cache`
ties them together."""

from .batch import NO_PAGE, PAGE, UNLIMITED, Batch, Chunk, Sequence, pages_for
from .cache import KVCache
from .group import CacheLayer, PageGroup

__all__ = [
    "NO_PAGE",
    "PAGE",
    "UNLIMITED",
    "Batch",
    "CacheLayer",
    "Chunk",
    "KVCache",
    "PageGroup",
    "Sequence",
    "pages_for",
]
