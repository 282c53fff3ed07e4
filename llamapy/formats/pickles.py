"""PyTorch's pickles, read by its restricted loader and no other."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..quant.formats import BF16, F16, F32
from .checkpoint import StoredTensor, Tensors
from .diagnose import about, is_pickle, read_head

_FORMATS = {"torch.float32": F32, "torch.float16": F16, "torch.bfloat16": BF16}


def load(path: Path) -> dict[Any, Any]:
    with about(path):
        head = read_head(path)
        if not is_pickle(head):
            raise Error(f"this is not a PyTorch file: it starts with {head[:40]!r}")
        if not head.startswith(b"PK"):
            raise Error(
                "this is a bare pickle, as from before torch 1.6, and could run code;"
                " if you trust it, load it in torch and save it again"
            )
        if not zipfile.is_zipfile(path):
            raise Error("the file is truncated; download it again")
        torch = _torch()
        try:
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:  # a damaged pickle can raise anything
            if needed := re.search(r"GLOBAL (\S+)", str(error)):
                remedy = "save only tensors and plain values"
                raise Error(f"this pickle needs {needed[1]}, which could run code; {remedy}") from None
            cause = type(error).__name__
            raise Error(f"the file is truncated or damaged ({cause}); download it again") from None
        if not isinstance(content, dict):
            raise Error(f"this pickle holds a {type(content).__name__}, and no model")
        return content


def stored_tensors(state: dict[Any, Any]) -> Tensors:
    """The prefix is what `torch.compile` adds."""
    return {str(key).removeprefix("_orig_mod."): _stored(key, tensor) for key, tensor in state.items()}


def _stored(key: Any, tensor: Any) -> StoredTensor:
    torch = _torch()
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise Error(f"the entry {key!r} is no dense tensor")
    if str(tensor.dtype) not in _FORMATS:
        raise Error(f"the tensor {key!r} is {tensor.dtype}; {', '.join(_FORMATS)} are supported")
    if tensor.nbytes > tensor.untyped_storage().nbytes():
        raise Error(f"the tensor {key!r} is larger than the data that the file has for it")

    def read(start: int, stop: int) -> np.ndarray:
        rows = tensor.detach()[start:stop].contiguous().flatten()
        return rows.view(torch.uint8).numpy().reshape(stop - start, -1)

    return StoredTensor(tuple(tensor.shape), _FORMATS[str(tensor.dtype)], read)


def _torch() -> Any:
    remedy = 'run `pip install ".[export]"` in llamapy\'s folder'
    try:
        import torch
    except ImportError:
        raise Error(f"reading a PyTorch file needs torch; {remedy}") from None
    if torch.__version__ < "2.6":
        raise Error(f"torch {torch.__version__} can be made to run a pickle's code; {remedy}")
    return torch
