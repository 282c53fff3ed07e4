"""How many threads, how long a context and how much KV cache a model gets."""

import re
from bisect import bisect_left
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any, NamedTuple

from ..backends.cpu.kv_memory import in_whole_slabs
from ..backends.cpu.machine import usable_cores, usable_memory
from ..backends.kv_memory import page_bytes
from ..convert.dtypes import choose_formats
from ..engine.runner import BATCH_CAPACITY
from ..errors import Error, whole_number
from ..families.assembly import cache_layers
from ..formats.checkpoint import Checkpoint
from ..kv_cache import PAGE, UNLIMITED, CacheLayer, KVCache, pages_for
from ..kv_cache.cache import grouped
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
    def of(cls, source: Checkpoint, quantize: str | None, cache_type: str = "auto") -> Footprint:
        formats = choose_formats(source, quantize)
        layers = cache_layers(source.config, formats["layers.0.wq"])
        return cls(source, formats, [replace(x, quantized=cache_type == "q8_0") for x in layers])

    def size(self, name: str) -> int:
        return self.formats[name].nbytes(self.source.tensors[name].shape)

    @property
    def weight_bytes(self) -> int:
        return sum(map(self.size, self.formats))

    @property
    def bytes_per_token(self) -> int:
        """The matrices that a step of one token reads. Of an embedding table, that is only a row."""
        config: Any = self.source.config
        total = self.size("token_embedding") * config.tied_classifier
        for name, tensor in self.source.tensors.items():
            if len(tensor.shape) == 3:
                total += self.size(name) * config.experts_per_token // config.n_experts
            elif len(tensor.shape) == 2 and not name.endswith("embedding"):
                total += self.size(name)
        return total


def choose_threads(threads: int | None, weight_bytes: int) -> int:
    if threads is None:
        return 1 if weight_bytes < SMALL_MODEL_BYTES else usable_cores()
    return whole_number("threads", threads, 1, MAX_THREADS)


def wanted_context(context: int | None, trained: int) -> int:
    return trained if context is None else whole_number("context", context, 1, trained)


def at_context(source: Checkpoint, context: int | None) -> Checkpoint:
    """LongRoPE's table for long texts makes short ones worse, and changing tables on the way would spoil the
    cache. So it is used only if a long context is asked for."""
    config, scaling = source.config, source.config.rope_scaling
    if not scaling or scaling.kind != "longrope":
        return source
    if context is not None and wanted_context(context, config.seq_len) > scaling.original_length:
        return source
    if context is None and config.seq_len > scaling.original_length:
        notice(f"the context is {scaling.original_length:,} tokens; --context gives up to {config.seq_len:,}")
    short = replace(scaling, table=scaling.short_table)
    length = min(config.seq_len, scaling.original_length)
    return replace(source, config=replace(config, rope_scaling=short, seq_len=length))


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
    pages = most_pages(lambda pages: sum(cache_bytes(model.layers, pages) for model in models) <= size, size)
    pages = in_whole_slabs(pages)
    return [new_cache(x.layers, pages, idle_pages(pages) if memory is None else UNLIMITED) for x in models]


def page_limit(layer: CacheLayer, layers: list[CacheLayer], pages: int) -> int:
    """For that layer's group, in a cache that holds so many pages of text.

    Beside full layers, sliding ones need a window for each running request, however long its text.
    """
    if (layer.window or UNLIMITED) == max(other.window or UNLIMITED for other in layers):
        return pages
    two_requests = 2 * pages_for((layer.window or 0) + BATCH_CAPACITY + PAGE)
    return min(pages, in_whole_slabs(max(pages // 8, two_requests)))


def cache_bytes(layers: list[CacheLayer], pages: int, among: Container[int] | None = None) -> int:
    """Of all layers, or of those with some indices."""
    return sum(
        page_limit(group[0], layers, pages)
        * page_bytes([x for x in group if among is None or x.index in among])
        for group in grouped(layers)
    )


def most_pages(fit: Callable[[int], bool], bound: int) -> int:
    return bisect_left(
        range(1, min(max(bound, 0), UNLIMITED // 2) + 1), True, key=lambda pages: not fit(pages)
    )


def new_cache(layers: list[CacheLayer], pages: int, max_idle: int) -> KVCache:
    return KVCache(layers, [page_limit(group[0], layers, pages) for group in grouped(layers)], max_idle)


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
