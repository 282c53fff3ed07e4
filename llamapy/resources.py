"""How many threads, how long a context and how much KV cache a model gets."""

import re

from .backends.cpu.machine import usable_cores, usable_memory
from .backends.cpu.pages import page_bytes, pages_within
from .errors import Error
from .kv_cache import PAGE, CacheLayer, KVCache
from .options import whole_number
from .progress import megabytes, notice

SMALL_MODEL_BYTES = 2 << 20  # below this, handing work to another core takes longer than the work
MOST_THREADS = 1024
IDLE_TOKENS = 8192  # kept for reuse by default. More takes memory that the user has not offered


def choose_threads(threads: int | None, weight_bytes: int) -> int:
    if threads is None:
        return 1 if weight_bytes < SMALL_MODEL_BYTES else usable_cores()
    return whole_number("threads", threads, 1, MOST_THREADS)


def choose_context(context: int | None, trained: int, cache: KVCache) -> int:
    context = trained if context is None else whole_number("context", context, 1, trained)
    if cache.longest < context:
        notice(f"the cache memory holds {cache.longest:,} tokens, and so limits the context")
    return min(context, cache.longest)


def choose_cache(memory: int | str | None, layers: list[CacheLayer], weight_bytes: int) -> KVCache:
    if memory is None:
        total = usable_memory()
        limit = max(pages_within(max((total - weight_bytes) * 3 // 4, total // 8), layers), 1)
        return KVCache(layers, limit, most_idle=min(IDLE_TOKENS // PAGE, limit // 4))
    size = _bytes(memory) if isinstance(memory, str) else whole_number("cache_memory", memory, 0)
    if size < page_bytes(layers):
        raise Error(
            f"the cache memory is {size:,} bytes, but one page of {PAGE} tokens takes"
            f" {megabytes(page_bytes(layers))}; give more, such as 512MB"
        )
    return KVCache(layers, pages_within(size, layers))


def _bytes(text: str) -> int:
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not size:
        raise Error(f"the cache memory is {text!r:.60}, but must be a size such as 512MB or 2GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
