"""Compile every launch that the CUDA back end makes, without a GPU. Prints facts about the PTX, as JSON.

NumPy's arrays stand in for the GPU's, so the kernels get the argument types of a real run.
"""

import json
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
from numba import cuda
from numba.cuda import dispatcher
from support import normal, random_matrix

from llamapy.backends.cuda import backend, lowering, primitives
from llamapy.backends.fusing import count_readers
from llamapy.graph import Graph
from llamapy.graph.nodes import PerStep
from llamapy.kv_cache import Batch, CacheLayer, KVCache


def every_operation(format, cache):
    g, (weight, _) = Graph(), random_matrix(format, 32, 32)
    x, rotations = (
        g.matmul(g.embed(weight, PerStep.tokens), weight),
        g.rotations(normal(8), 1, PerStep.positions),
    )
    x = g.rope(g.rmsnorm(g.rmsnorm(x, normal(32), 1e-5), normal(16), 1e-5), rotations)
    x = g.softcap(g.scale(g.geglu(x, x), 2), 30)
    g.keep_wanted(g.add(x, g.swiglu(x, g.attention(x, x, x, cache.layers[0]))), PerStep.wanted)
    return g.nodes


def launches():
    found = {}

    def note(self, kernel, grid, block, *arguments):
        found[kernel, tuple(map(kernel.typeof_pyval, arguments))] = format.name

    lowering.Lowering._launch, primitives.check_gpu = note, lambda: None
    primitives.matrix_products = lambda *_: nullcontext(print)
    cuda.stream = lambda: SimpleNamespace(synchronize=lambda: None)
    cuda.to_device = lambda array, stream: array.copy()
    cuda.device_array = lambda shape, dtype, stream: np.empty(shape, dtype)
    for format in backend.FORMATS:
        gpu, batch = backend.Gpu(), Batch(64)
        cache = KVCache([CacheLayer(0, 2, 16, "f32" if format.name == "f32" else "f16")], [4])
        nodes = every_operation(format, cache)
        loaded = gpu.load([nodes := gpu.optimized(nodes, count_readers(nodes))], batch, cache)
        for count in range(1, 65):
            loaded._step.tokens = loaded._step.wanted = count
            list(
                lowering.Lowering(loaded._memory, loaded.kv_memories, loaded._step, None, print).launches(
                    nodes
                )
            )
    return found


if __name__ == "__main__":
    capability, facts = divmod(int(sys.argv[1]), 10), []
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)
    for (kernel, types), format in launches().items():
        bounds = kernel.targetoptions["launch_bounds"]
        ptx, _ = cuda.compile_ptx(kernel.py_func, types, cc=capability, launch_bounds=bounds)
        facts.append(
            {
                "kernel": kernel.py_func.__name__,
                "format": format,
                "target": re.search(r"\.target (sm_\d+)", ptx)[1],
                "uses": [word for word in ("dp4a", ".f64", ".local", "call.uni") if word in ptx],
            }
        )
    print(json.dumps(facts))
