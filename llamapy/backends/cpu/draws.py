"""The tokens to sample after a step, as the kernel sees them. Each is a job for the team."""

import struct

import numpy as np

from ...sampling.draw import Draw
from .abi import Rows, sampling_scratch
from .lowering import Call, constant

_PACKED = struct.Struct("".join("d" if kind is float else "q" for kind in Draw.__annotations__.values()))


class DrawMemory:
    def __init__(self, logits: np.ndarray) -> None:
        """`logits` is (capacity, padded vocab_size)."""
        capacity, stride = logits.shape
        self._count, self._tokens = np.zeros(1, np.int64), np.zeros(capacity, np.int64)
        self._draws = bytearray(capacity * _PACKED.size)
        arguments = self._tokens, Rows(logits, stride, stride), np.frombuffer(self._draws, np.int64)
        self.call = Call("common", "sample", arguments, self._count, 1, constant(1))
        self.scratch_floats = sampling_scratch(stride)

    def fill(self, draws: list[Draw]) -> None:
        self._count[0] = len(draws)
        for index, draw in enumerate(draws):
            _PACKED.pack_into(self._draws, index * _PACKED.size, *draw)

    def tokens(self) -> list[int]:
        return self._tokens[: self._count[0]].tolist()
