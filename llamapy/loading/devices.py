"""Opening the GPU, and deciding how much of a model and its cache it gets."""

from bisect import bisect_left
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from ..backends.kv_memory import page_bytes
from ..engine.offload import Offload
from ..errors import Error, missing_extra
from ..kv_cache.pages import PAGE, UNLIMITED, KVCache, pages_for
from ..progress import megabytes, notice
from ..quant.formats import padded
from ..sampling.options import whole_number
from .resources import Footprint, choose_caches, default_cache_bytes, idle_pages, wanted_context

if TYPE_CHECKING:
    from ..backends.cuda.backend import Gpu

MIN_CACHE_TOKENS = 4096  # of cache, which come before more layers
AMPLE_TOKENS = 32768  # by default the cache stops here, or at a longer context, and leaves the rest free
ALLOCATION = 2 << 20  # the driver hands out larger arrays in such units


class GpuRequest(NamedTuple):
    gpu: Gpu
    layers: int | None  # None: as many as fit


def open_gpu(device: str, gpu_layers: int | None) -> GpuRequest | None:
    if device not in ("cpu", "cuda"):
        raise Error(f"device is {device!r:.60}, but must be 'cpu' or 'cuda'")
    layers = None if gpu_layers is None else whole_number("gpu_layers", gpu_layers, 0)
    if device == "cpu" and layers:
        raise Error("GPU layers need the device 'cuda'; add --device cuda")
    if device == "cpu" or layers == 0:
        return None
    if not (find_spec("numba_cuda") and find_spec("nvmath")):
        raise missing_extra("the device 'cuda'", "cuda", "numba-cuda")
    try:
        from ..backends.cuda.backend import Gpu
    except ImportError as error:  # NVIDIA's packages check each other's versions
        raise Error(f"the [cuda] extra is broken: {str(error).splitlines()[0]}") from error
    return GpuRequest(Gpu(), layers)


def divide_memory(
    models: list[Footprint],  # the model, then its draft model, which goes to the GPU whole
    context: int | None,
    cache_memory: int | str | None,
    request: GpuRequest | None,
    capacity: int,  # of a batch
) -> tuple[list[KVCache], list[Offload | None]]:
    caches = choose_caches(cache_memory, models)
    if not request:
        return caches, [None] * len(models)
    gpu, free, config = request.gpu, request.gpu.free_bytes(), models[0].config
    longest = wanted_context(context, config.seq_len)
    min_pages = pages_for(longest if context else min(longest, MIN_CACHE_TOKENS))
    min_pages = min_pages if cache_memory is None else caches[0].limit
    draft_layers = [draft.config.n_layers for draft in models[1:]]

    def room(layers: int) -> int:
        """How many pages the GPU holds beside the weights."""
        shares = list(zip(models, [layers, *draft_layers], strict=True))
        fixed = sum(_fixed_bytes(gpu, model, count, capacity) for model, count in shares)
        page = sum(page_bytes(model.layers[:count]) for model, count in shares)
        return (free - fixed) // page

    most = bisect_left(range(1, config.n_layers + 1), True, key=lambda n: room(n) < min_pages)
    layers = min(request.layers or most, config.n_layers)
    if not 0 < layers <= most:
        remedy = f"try --gpu-layers {most}, " if most else "try "
        raise Error(
            f"the GPU has {megabytes(free)} free, which holds {most} of {config.n_layers} layers with"
            f" {min_pages * PAGE:,} tokens of cache; {remedy}--quantize or a smaller cache or context"
        )
    if layers < config.n_layers and not request.layers:
        notice(f"the GPU's memory holds {layers} of {config.n_layers} layers; the others run on the CPU")
    if lacking := sorted(
        {x.name for model in models for x, _ in model.tensors.values() if x not in gpu.formats}
    ):
        notice(f"the GPU has no kernels for {', '.join(lacking)}, so the CPU stands in; try --quantize q8_0")

    if cache_memory is None:
        on_host = page_bytes(models[0].layers[layers:])
        limit = min(room(layers), pages_for(max(longest, AMPLE_TOKENS)))
        limit = min(limit, max(default_cache_bytes(models) // on_host, 1)) if on_host else limit
        caches = [KVCache(x.layers, limit, idle_pages(limit) if on_host else UNLIMITED) for x in models]
    return caches, [Offload(gpu, count) for count in (layers, *draft_layers)]


def _fixed_bytes(gpu: Gpu, model: Footprint, layers: int, capacity: int) -> int:
    """An upper bound on the weights that `offload.placed` gives the GPU, and on the memory of a step."""
    config = model.config
    first = config.n_layers - layers
    names = [
        f"layers.{index}.{name}" for index in range(first, config.n_layers) for name in config.layer_shapes()
    ]
    names += ["final_norm"] + ["classifier"] * (not config.tied_classifier)
    names += ["token_embedding"] * (config.tied_classifier or not first)
    sizes = [size for format, size in map(model.tensors.__getitem__, names) if format in gpu.formats]
    widest = max(config.dim, config.hidden_dim, config.n_heads * padded(config.head_size))
    step = 4 * capacity * (padded(config.vocab_size) + 12 * padded(widest))
    weights = sum(padded(size, min(ALLOCATION, 1 << size.bit_length())) for size in sizes)
    return weights + step + gpu.overhead_bytes
