"""Load compiled kernels, from the cache if they are there. This takes llvmlite, but not numba."""

import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from itertools import cycle
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryFile
from typing import Any

from ...errors import Error
from ...progress import notice, report
from ...system.files import write_atomically
from ...system.forking import hold_while_forking
from .abi import words
from .machine import usable_cores
from .target import Target, current_target

_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # such a call lets go of the GIL


class Library:
    def __init__(self, target: Target, object_code: bytes) -> None:
        import llvmlite.binding as llvm

        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self._functions: dict[str, Callable[[bytes], int]] = {}

    def address(self, name: str) -> int:
        address = self._engine.get_function_address(name)
        if not address:
            raise LookupError(f"there is no kernel named {name}")
        return address

    def function(self, name: str) -> Callable[[bytes], int]:
        """An entry point, to be called with packed arguments."""
        if name not in self._functions:
            self._functions[name] = _PROTOTYPE(self.address(name))
        return self._functions[name]

    def call(self, name: str, *arguments: Any) -> int:
        return self.function(name)(words(arguments))


_loaded: dict[tuple[Target, str], Library] = {}  # never unloaded: a thread may be running the code
_loading = threading.RLock()
hold_while_forking(_loading)


def load_libraries(*names: str) -> dict[str, Library]:
    """The libraries that `kernels/libraries.py` knows by these names. Missing ones compile side by side."""
    target = current_target()
    with _loading:
        codes = {name: _read_cached(target, name) for name in names if (target, name) not in _loaded}
        if missing := [name for name, code in codes.items() if not code]:
            listed = ", ".join(missing)
            notice(f"compiling {target.instruction_set} kernels, for the first run only: {listed}")
            compiled = _compile(target, missing)
            _write_cached(target, compiled)
            codes |= compiled
        for name, code in codes.items():
            _loaded[target, name] = Library(target, code)
        return {name: _loaded[target, name] for name in names}


def _compile(target: Target, names: list[str]) -> dict[str, bytes]:
    """Processes of their own keep numba's memory, and the user's settings for it, out of this one."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment |= {
        "NUMBA_CPU_NAME": target.cpu,
        "NUMBA_CPU_FEATURES": target.features,
        "NUMBA_OPT": "0",  # each library is optimised once, as a whole
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    count, codes = min(usable_cores(), len(names)), dict[str, bytes]()
    with ExitStack() as stack:
        children = []
        for first in range(count):
            command = [sys.executable, "-P", "-m", f"{__package__}.build", *names[first::count]]
            errors = stack.enter_context(TemporaryFile())
            child = Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=errors)
            children.append((stack.enter_context(child), errors))
            stack.callback(child.kill)  # should we be interrupted
        for name, (child, errors) in zip(names, cycle(children)):
            report("compiling", len(codes), len(names))
            assert child.stdout
            size = int.from_bytes(child.stdout.read(8))
            codes[name] = child.stdout.read(size)
            if not 0 < size == len(codes[name]):
                status, _ = child.wait(), errors.seek(0)
                output = errors.read().decode(errors="replace").strip() or f"exit status {status}"
                cause = output.splitlines()[-1]  # `build.py` ends with a summary
                raise Error(f"cannot compile the {name} kernels: {cause}") from RuntimeError(output)
    report("compiling", len(codes), len(names))
    return codes


def _write_cached(target: Target, codes: dict[str, bytes]) -> None:
    try:
        for name, code in codes.items():
            path = _cache_path(target, name)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically({path: [hashlib.sha256(code).digest(), code]})
    except OSError as error:
        remedy = "set LLAMAPY_CACHE to another folder"
        notice(f"cannot keep kernels in {path.parent} ({error.strerror}); {remedy}")


def _read_cached(target: Target, name: str) -> bytes:
    """The object code, or nothing if its file is absent or damaged."""
    try:
        content = _cache_path(target, name).read_bytes()
    except OSError:
        return b""
    checksum, code = content[:32], content[32:]
    return code if hashlib.sha256(code).digest() == checksum else b""


def _cache_path(target: Target, name: str) -> Path:
    import llvmlite.binding

    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("LLAMAPY_CACHE") or Path(user_cache, "llamapy"))
    # Each numba release requires its own llvmlite, whose version is known without importing numba.
    key = repr((_source_hash(), llvmlite.__version__, llvmlite.binding.get_process_triple(), target))
    return folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.kernels"


@cache
def _source_hash() -> str:
    here = Path(__file__).parent
    # The kernels import from these.
    shared = "quant/formats.py", "quant/reference.py", "kv_cache/batch.py", "sampling/draw.py"
    sources = [*sorted(here.rglob("*.py")), *(here.parents[1] / name for name in shared)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
