"""Keeping finished tensors on disk, so that memory holds only the layer that is being rounded."""

import os
import threading
from typing import IO

import numpy as np

from ..formats.checkpoint import StoredTensor
from ..quant.formats import Format


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()

    def store(self, rows: np.ndarray, shape: tuple[int, ...], format: Format) -> StoredTensor:
        row_bytes = rows.shape[1]
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(rows).data)

        def read(start: int, stop: int) -> np.ndarray:
            with self._lock:
                self._file.seek(offset + start * row_bytes)
                return np.frombuffer(self._file.read((stop - start) * row_bytes), np.uint8).reshape(
                    -1, row_bytes
                )

        return StoredTensor(shape, format, read)
