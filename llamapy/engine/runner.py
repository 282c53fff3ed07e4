"""A model on its devices: chunks of sequences go in, and logits come out."""

from functools import cached_property

import numpy as np

from ..backends.executor import Executor
from ..backends.splitting import Placement
from ..errors import CacheFull
from ..families.assembly import assemble_weights, record_graph
from ..formats.checkpoint import Checkpoint
from ..formats.session import fingerprint
from ..kv_cache import UNLIMITED, Batch, Chunk, KVCache, Sequence
from ..model import Config
from ..quant.tiles import Weight

BATCH_CAPACITY = 256  # tokens in a step: enough to keep the matmuls busy, and Ctrl-C waits for one step only


def batch_capacity(config: Config) -> int:
    """An expert gets only a share of a step's tokens, so it takes more of them to keep it busy."""
    return 2 * BATCH_CAPACITY if getattr(config, "n_experts", None) else BATCH_CAPACITY


class ModelRunner:
    def __init__(
        self, source: Checkpoint, tensors: dict[str, Weight], cache: KVCache, placement: Placement
    ) -> None:
        self.config, self.cache, self.placement = source.config, cache, placement
        self.capacity = batch_capacity(self.config)
        self._tensors, self._weight_file, self._batch = tensors, source.mapped, Batch(self.capacity)
        self.weights = assemble_weights(self.config, tensors)
        self.graph = record_graph(self.config, self.weights, cache.layers)
        self.executor = Executor(self.graph.nodes, self._batch, cache, placement)

    def forward(self, chunks: list[Chunk]) -> np.ndarray:
        """(wanted slots, vocab_size), valid until the next call. The chunks' slots must be reserved."""
        self._batch.chunks = chunks
        logits = self.executor.run()
        self.check_weights()
        return logits

    def prefill(self, sequence: Sequence, stop: int = UNLIMITED) -> None:
        """Compute all that one sequence lacks, or that before slot `stop`."""
        cache, stop = self.cache, min(stop, len(sequence.tokens))
        if not sequence.pages and stop:
            with cache:
                cache.adopt(sequence, *cache.match(sequence, stop))
        while sequence.computed < stop:
            with cache:
                chunk = cache.next_chunk(sequence, min(self.capacity, stop - sequence.computed), UNLIMITED)
            if not chunk:  # the sequence keeps what it has, so that a later call need not start again
                raise CacheFull("the KV cache is too full to compute a sequence again")
            self.forward([chunk])
            with cache:
                cache.advance(sequence, chunk.stop)

    def check_weights(self) -> None:
        """Raises `FileChanged` if they are no longer those that were loaded."""
        if self._weight_file:
            self._weight_file.check()

    @cached_property
    def fingerprint(self) -> str:
        hashed = fingerprint(self.config, self._tensors)
        self.check_weights()
        return hashed

    def has_fingerprint(self, hashed: str) -> bool:
        """The second kind takes seconds to compute, but a session that is saved again gets the first."""
        return hashed == self.fingerprint or hashed == fingerprint(self.config, self._tensors, as_f16=True)
