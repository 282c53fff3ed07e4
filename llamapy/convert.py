"""From a checkpoint's tensors to the kernels' tiles: in memory to run them, or into a `.bin`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from .backends.cpu.native import load_libraries
from .errors import Error
from .files import write_atomically
from .formats import Checkpoint, bin
from .formats.diagnose import about
from .model import TransformerWeights
from .progress import Progress
from .quant import BLOCK, F32, FORMATS, Q4_0, Q8_0, Format, Matrix, aligned_zeros, padded, tile

CHUNK_WEIGHTS = 1 << 20  # converted at a time: memory stays small however large a tensor is


def encode(values: np.ndarray, format: Format) -> np.ndarray:
    """(rows, columns) floats as tiles, in bytes."""
    if any(size % BLOCK for size in values.shape):
        values = np.pad(values, [(0, -size % BLOCK) for size in values.shape])
    if not format.quantized:
        return tile(format, _narrowed(values, format.value_type)).view(np.uint8).ravel()
    values = _narrowed(values, np.float32)
    codes, scales = np.empty(values.shape, np.uint8), np.empty(values.size // BLOCK, np.float32)
    load_libraries("quantize")["quantize"].call(f"quantize_{format.name}", codes, scales, values, len(scales))
    return tile(format, codes, _narrowed(scales, np.float16)).view(np.uint8).ravel()


def _narrowed(values: np.ndarray, dtype: type) -> np.ndarray:
    if values.dtype == dtype and dtype is not np.float32:
        return np.ascontiguousarray(values)
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(values, dtype)
        if not np.isfinite(values).all():
            raise Error("it holds NaN, infinity, or a value too large for the format")
    return values


class Conversion:
    """A checkpoint with its matrices in the format `dtype`, or as they are stored."""

    def __init__(self, source: Checkpoint, dtype: str | None, progress: Progress) -> None:
        if dtype is not None and dtype not in FORMATS:
            raise Error(f"the format {dtype!r} is unknown; choose from {', '.join(FORMATS)}")
        self._source, self._progress = source, progress
        self.formats = {name: self._format(name, dtype) for name in source.tensors}
        self._done, self._total = 0, sum(map(self.nbytes, source.tensors))

    def nbytes(self, name: str) -> int:
        return self.formats[name].nbytes(self._source.tensors[name].shape)

    def weights(self) -> TransformerWeights:
        tensors = {name: self._in_memory(name) for name in self._source.tensors}
        return TransformerWeights.from_tensors(self._source.config, tensors)

    def export(self, output: Path, force: bool) -> None:
        chunks = bin.write(self._source, self.formats, self._chunks)
        with about(output):
            if not output.exists():
                output.parent.mkdir(parents=True, exist_ok=True)
            elif not output.is_file():
                raise Error("this exists and is not a file; name the .bin to write")
            elif any(output.samefile(file) for file in self._source.files):
                raise Error("this is the source; choose another name for the output")
            elif not force:
                if not _holds(output, chunks):
                    raise Error("a different file has this name; give --force to replace it")
                return
            write_atomically(output, chunks)

    def _format(self, name: str, dtype: str | None) -> Format:
        tensor = self._source.tensors[name]
        if len(tensor.shape) == 1:
            return F32
        # Four bits cost most in the classifier, whose errors no later layer evens out.
        classifier = "token_embedding" if self._source.config.tied_classifier else "classifier"
        if dtype == Q4_0.name and name == classifier:
            return Q8_0
        return FORMATS[dtype] if dtype else tensor.format

    def _in_memory(self, name: str) -> Matrix | np.ndarray:
        tensor, format = self._source.tensors[name], self.formats[name]
        if tensor.tiled and tensor.format is format:
            return tensor.tiled
        data, offset = aligned_zeros(self.nbytes(name)), 0
        for chunk in self._chunks(name):
            data[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        return Matrix(format, tensor.shape, data) if len(tensor.shape) == 2 else data.view(np.float32)

    def _chunks(self, name: str) -> Iterator[memoryview]:
        with about(self._source.files[0]):
            try:
                for chunk in self._encoded(name):
                    yield chunk.data
                    self._done += len(chunk)
                    self._progress("converting", self._done, self._total)
            except Error as error:
                raise Error(f"cannot convert the tensor {name}: {error}") from None

    def _encoded(self, name: str) -> Iterator[np.ndarray]:
        tensor, format = self._source.tensors[name], self.formats[name]
        rows = tensor.shape[0]
        if len(tensor.shape) == 1:
            yield _narrowed(tensor.read(0, rows), np.float32).view(np.uint8)
        elif tensor.tiled and tensor.format is format:
            yield tensor.tiled.data
        else:
            step = padded(max(1, CHUNK_WEIGHTS // tensor.shape[1]))
            for start in range(0, rows, step):
                yield encode(tensor.read(start, min(start + step, rows)), format)


def _holds(path: Path, chunks: Iterable[bytes | memoryview]) -> bool:
    with path.open("rb") as file:
        return all(file.read(len(chunk)) == bytes(chunk) for chunk in chunks) and not file.read(1)
