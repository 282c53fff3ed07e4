"""Opening a device, and deciding how much of a model and its cache a GPU gets."""

from bisect import bisect_left
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from ..backends.cpu.backend import Cpu
from ..backends.interface import Host
from ..engine.runner import batch_capacity
from ..errors import Error, missing_extra, whole_number
from ..families.assembly import extra_shapes
from ..kv_cache import PAGE, UNLIMITED, KVCache, pages_for
from ..progress import megabytes, notice
from ..quant.formats import padded
from .resources import (
    Footprint,
    cache_bytes,
    choose_caches,
    default_cache_bytes,
    idle_pages,
    most_pages,
    new_cache,
    wanted_context,
)

if TYPE_CHECKING:
    from ..backends.cuda.backend import Gpu

MIN_CACHE_TOKENS = 4096  # the GPU takes a layer only if this much cache still fits
AMPLE_TOKENS = 32768  # the default size of the GPU's cache, unless the context is longer
ALLOCATION = 2 << 20  # the driver hands out larger arrays in such units


class DeviceChoice(NamedTuple):
    name: str = "cpu"
    gpu: Gpu | None = None
    gpu_layers: int | None = None  # None: as many as fit

    def host(self, threads: int) -> Host:
        if self.name != "numpy":
            return Cpu(threads)
        from ..backends.numpy_backend import Numpy

        return Numpy()


def open_device(device: str, gpu_layers: int | None) -> DeviceChoice:
    if device not in ("cpu", "cuda", "numpy"):
        raise Error(f"device is {device!r:.60}, but must be 'cpu', 'cuda' or 'numpy'")
    layers = None if gpu_layers is None else whole_number("gpu_layers", gpu_layers, 0)
    if device != "cuda" and layers:
        raise Error("GPU layers need the device 'cuda'; add --device cuda")
    if device != "cuda" or layers == 0:
        return DeviceChoice("numpy" if device == "numpy" else "cpu")
    if not (find_spec("numba_cuda") and find_spec("nvmath")):
        raise missing_extra("the device 'cuda'", "cuda", "numba-cuda")
    try:
        from ..backends.cuda.backend import Gpu
    except ImportError as error:  # NVIDIA's packages check each other's versions
        raise Error(f"the [cuda] extra is broken: {str(error).splitlines()[0]}") from error
    return DeviceChoice(device, Gpu(), layers)


def divide_memory(
    models: list[Footprint], context: int | None, cache_memory: int | str | None, device: DeviceChoice
) -> tuple[list[KVCache], list[int]]:
    """Each model's KV cache, and how many of its layers go to the GPU. All of a draft model's do."""
    caches, config = choose_caches(cache_memory, models), models[0].source.config
    if not (gpu := device.gpu):
        return caches, [0] * len(models)
    free = gpu.free_bytes()
    longest = wanted_context(context, config.seq_len)
    min_pages = pages_for(longest if context else min(longest, MIN_CACHE_TOKENS))
    min_pages = min_pages if cache_memory is None else caches[0].groups[0].limit
    draft_layers = [draft.source.config.n_layers for draft in models[1:]]

    def room(layers: int) -> int:
        """How many pages the GPU holds beside the weights."""
        shares = list(zip(models, [layers, *draft_layers], strict=True))
        fixed = sum(_fixed_bytes(gpu, model, count) for model, count in shares)
        last = [(model.layers, range(model.source.config.n_layers)[-count:]) for model, count in shares]
        return most_pages(
            lambda pages: sum(cache_bytes(x, pages, on) for x, on in last) <= free - fixed, free
        )

    fitting = bisect_left(range(1, config.n_layers + 1), True, key=lambda n: room(n) < min_pages)
    layers = min(device.gpu_layers or fitting, config.n_layers)
    if not 0 < layers <= fitting:
        remedy = f"try --gpu-layers {fitting}, " if fitting else "try "
        raise Error(
            f"the GPU has {megabytes(free)} free, which holds {fitting} of {config.n_layers} layers with"
            f" {min_pages * PAGE:,} tokens of cache; {remedy}--quantize or a smaller cache or context"
        )
    if layers < config.n_layers and not device.gpu_layers:
        notice(f"the GPU's memory holds {layers} of {config.n_layers} layers; the others run on the CPU")
    if lacking := sorted({x.name for one in models for x in one.formats.values() if x not in gpu.formats}):
        notice(f"the GPU has no kernels for {', '.join(lacking)}, so the CPU stands in; try --quantize q8_0")

    if cache_memory is None:
        limit, size = min(room(layers), pages_for(max(longest, AMPLE_TOKENS))), default_cache_bytes(models)
        on_host = range(config.n_layers - layers)
        limit = max(most_pages(lambda pages: cache_bytes(models[0].layers, pages, on_host) <= size, limit), 1)
        caches = [new_cache(x.layers, limit, idle_pages(limit) if on_host else UNLIMITED) for x in models]
    return caches, [layers, *draft_layers]


def host_share(model: Footprint, gpu_layers: int) -> set[str]:
    """The names of the weights and cache layers that stay on the CPU. The GPU gets the last layers and the
    classifier, so that a step changes devices only once."""
    on_host = tuple(f"layers.{index}." for index in range(model.source.config.n_layers - gpu_layers))
    names = *model.formats, *(layer.name for layer in model.layers)
    first = {"token_embedding", *extra_shapes(model.source.config)} if on_host else set()
    return {name for name in names if name.startswith(on_host)} | first


def _fixed_bytes(gpu: Gpu, model: Footprint, layers: int) -> int:
    """An upper bound on the GPU's share of the weights, and on the memory of a step."""
    config = model.source.config
    names = model.formats.keys() - host_share(model, layers)
    names |= {"token_embedding"} if config.tied_classifier else set()
    names = {name for name in names if len(model.source.tensors[name].shape) < 3}  # experts stay on the CPU
    sizes = [model.size(name) for name in names if model.formats[name] in gpu.formats]
    matrices = [model.source.tensors[name].shape for name in names - {"token_embedding", "classifier"}]
    widest = max(
        config.n_heads * padded(config.head_size), config.hidden_dim, *(shape[-1] for shape in matrices)
    )
    step = 4 * batch_capacity(config) * (padded(config.vocab_size) + 12 * padded(widest))
    weights = sum(padded(size, min(ALLOCATION, 1 << size.bit_length())) for size in sizes)
    return weights + step + gpu.overhead_bytes
