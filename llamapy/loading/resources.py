"""How many threads, how long a context and how much KV cache a model gets."""

import re
from typing import NamedTuple

from ..backends.cpu.kv_memory import in_whole_groups
from ..backends.cpu.machine import usable_cores, usable_memory
from ..backends.kv_memory import page_bytes
from ..convert.dtypes import choose_formats
from ..errors import Error, whole_number
from ..families.assembly import cache_layers
from ..formats.checkpoint import Checkpoint
from ..kv_cache import PAGE, UNLIMITED, CacheLayer, KVCache
from ..progress import megabytes, notice
from ..quant.formats import Format

SMALL_MODEL_BYTES = 2 << 20  # below this, a second thread, or a draft, costs more than it saves
MAX_THREADS = 1024
IDLE_TOKENS = 8192  # how many tokens of finished requests are kept for reuse, by default


class Footprint(NamedTuple):
    """What a model takes in memory."""

    source: Checkpoint
    formats: dict[str, Format]  # that its tensors get
    layers: list[CacheLayer]

    @classmethod
    def of(cls, source: Checkpoint, quantize: str | None) -> Footprint:
        formats = choose_formats(source, quantize)
        return cls(source, formats, cache_layers(source.config, formats["layers.0.wq"]))

    def size(self, name: str) -> int:
        return self.formats[name].nbytes(self.source.tensors[name].shape)

    @property
    def weight_bytes(self) -> int:
        return sum(map(self.size, self.formats))


def choose_threads(threads: int | None, weight_bytes: int) -> int:
    if threads is None:
        return 1 if weight_bytes < SMALL_MODEL_BYTES else usable_cores()
    return whole_number("threads", threads, 1, MAX_THREADS)


def wanted_context(context: int | None, trained: int) -> int:
    return trained if context is None else whole_number("context", context, 1, trained)


def choose_context(context: int | None, trained: int, cache: KVCache) -> int:
    context = wanted_context(context, trained)
    if cache.longest < context:
        notice(f"the cache memory holds {cache.longest:,} tokens, and so limits the context")
    return min(context, cache.longest)


def choose_caches(memory: int | str | None, models: list[Footprint]) -> list[KVCache]:
    """A model and its draft model share the memory so that both hold as many tokens."""
    page = sum(page_bytes(model.layers) for model in models)
    if memory is None:
        size = max(default_cache_bytes(models), page)
    else:
        size = _bytes(memory) if isinstance(memory, str) else whole_number("cache_memory", memory, 0)
    if size < page:
        needed = f"one page of {PAGE} tokens takes {megabytes(page)}"
        raise Error(f"the cache memory is {size:,} bytes, but {needed}; give more, such as 512MB")
    limit = in_whole_groups(size // page)
    max_idle = idle_pages(limit) if memory is None else UNLIMITED
    return [KVCache(model.layers, limit, max_idle) for model in models]


def default_cache_bytes(models: list[Footprint]) -> int:
    total = usable_memory()
    return max((total - sum(model.weight_bytes for model in models)) * 3 // 4, total // 8)


def idle_pages(limit: int) -> int:
    return min(IDLE_TOKENS // PAGE, limit // 4)


def _bytes(text: str) -> int:
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not size:
        raise Error(f"the cache memory is {text!r:.60}, but must be a size such as 512MB or 2GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
