"""Replay a recorded graph, or some splits of it, on an NVIDIA GPU."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

from ...errors import Error
from ...graph.nodes import Attends, Input, Node, Tensor
from ...kv_cache import Batch, KVCache
from ...quant.formats import padded_floats
from ...quant.tiles import Matrix
from ..fusing import fuse_additions
from ..interface import Receive, Send
from . import primitives
from .adapting import fuse_ropes, inputs_first
from .kernels.attention import MAX_HEAD_SIZE
from .kernels.weights import FORMATS
from .kv_memory import CudaKVMemory
from .lowering import COPIES, OPERATIONS, Lowering
from .memory import UNPACKED_BYTES, Memory
from .step import StepMemory, rounded_up

CUBLAS_BYTES = 32 << 20  # its workspace

# One token's norm is one block, however large the GPU.
warnings.filterwarnings("ignore", ".*Grid size .* will likely result in GPU under-utilization")


class Gpu:
    name = "cuda"
    formats = FORMATS
    overhead_bytes = UNPACKED_BYTES + CUBLAS_BYTES + (352 << 20)  # the rest: kernels, graphs, cuBLAS itself

    def __init__(self) -> None:
        primitives.check_gpu()

    def free_bytes(self) -> int:
        return primitives.free_bytes()

    def supports(self, node: Node) -> bool:
        if isinstance(node, Attends) and node.cache.head_size > MAX_HEAD_SIZE:
            return False
        formats = {x.format for x in node.weights if isinstance(x, Matrix)}
        return type(node) in OPERATIONS and formats <= set(FORMATS)

    def optimized(self, nodes: list[Node], readers: Counter[Tensor]) -> list[Node]:
        return fuse_additions(fuse_ropes(inputs_first(nodes), readers), readers)

    def load(self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache) -> CudaBackend:
        try:
            return CudaBackend(splits, batch, kv_cache)
        except CudaAPIError as error:  # such as when another program has taken the memory meanwhile
            cause = str(error)
        raise Error(f"cannot load the model onto the GPU ({cause}); try fewer --gpu-layers")


class CudaBackend:
    """Everything goes through one stream, and so happens in the order in which it is queued."""

    def __init__(self, splits: list[list[Node]], batch: Batch, kv_cache: KVCache) -> None:
        nodes, self._splits, self._stream = [x for split in splits for x in split], splits, cuda.stream()
        self._workspace = cuda.device_array(CUBLAS_BYTES, np.uint8, stream=self._stream)
        self._cleanup = ExitStack()
        self._gemm = self._cleanup.enter_context(primitives.matrix_products(self._stream, self._workspace))
        self._step = StepMemory(batch, len(kv_cache.groups), self._stream)
        self.kv_memories = [CudaKVMemory(group, nodes, self._stream) for group in kv_cache.groups]
        self._memory: Memory | None = Memory(nodes, self._step.capacity, self._stream)
        self._stream.synchronize()
        self._copies = [[x for x in split if isinstance(x, COPIES)] for split in splits]
        self._replays: dict[tuple[int, int, int], Callable[[], None]] = {}  # by split and size of the batch
        self._replayed_arrays = self._step.arrays

    def fill(self) -> None:
        if not self._memory:
            raise Error("the model is closed")
        cuda.current_context()  # a thread gets the GPU when it first asks
        self._step.fill()
        if self._replayed_arrays is not self._step.arrays:  # the graphs hold the old ones' addresses
            self._replays, self._replayed_arrays = {}, self._step.arrays

    def run_split(self, index: int) -> None:
        assert self._memory
        for node in self._copies[index]:
            if isinstance(node, Input | Receive) and (rows := self._step.rows(node.output)):
                given = node.sender.rows if isinstance(node, Receive) else padded_floats(node.values)
                self._memory[node.output][:rows].copy_to_device(given[:rows], self._stream)
        self._compute(index, self._memory)
        for node in self._copies[index]:
            if isinstance(node, Send) and (rows := self._step.rows(node.output)):
                self._memory[node.x][:rows].copy_to_host(node.rows[:rows], self._stream)
        self._stream.synchronize()

    def _compute(self, index: int, memory: Memory) -> None:
        """Python takes longer to launch a kernel than the GPU to run it, so launches are recorded."""
        key = index, rounded_up(self._step.tokens), rounded_up(self._step.wanted)
        if key in self._replays:
            return self._replays[key]()
        lowering = Lowering(memory, self.kv_memories, self._step, self._stream, self._gemm)
        launches = list(lowering.launches(self._splits[index]))

        def launch_all() -> None:
            for launch in launches:
                launch()

        launch_all()  # for real at first, since compiling and loading kernels cannot be recorded
        self._replays[key] = primitives.recorded(self._stream, launch_all) if launches else launch_all

    def close(self) -> None:
        """At once, though a stream of the model may still refer to this."""
        cuda.current_context()
        self._stream.synchronize()
        self._cleanup.close()
        self._replays, self._memory, self._workspace = {}, None, None
        for memory in self.kv_memories:
            memory.pool = None
        primitives.free_bytes()
