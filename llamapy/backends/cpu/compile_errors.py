"""Telling someone who has edited a kernel where it fails to compile, and why. numba's report takes pages."""

import re
import traceback
from pathlib import Path


def in_one_line(error: Exception) -> str:
    lines = list(map(str.strip, str(error.msg if isinstance(error, SyntaxError) else error).splitlines()))
    cause = next((line for line in lines if line and not line.startswith("Failed in")), repr(error))
    if call := next((line for line in lines if line.startswith(">>> ")), None):
        cause = f"{call[4:]} is not defined for these types"
    if "literal_value" in cause:
        cause = "a vector's rows and lanes must be constants"
    path, line = _place(error)
    return f"{Path(path).absolute()}, line {line}: {cause}"


def _place(error: Exception) -> tuple[str, int]:
    """The innermost line of kernel source that the error is about."""
    if named := re.search(r'File "([^"]+)", line (\d+):', str(error)):
        return named[1], int(named[2])
    if isinstance(error, SyntaxError):
        return str(error.filename), error.lineno or 0
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    for frame, _ in frames:  # numba's own frames know which instruction they were typing
        for name in "inst", "constraint":
            if place := getattr(frame.f_locals.get(name), "loc", None):
                return place.filename, place.line
        if code := getattr(frame.f_locals.get("function"), "__code__", None):  # or `build.py`'s, which kernel
            return code.co_filename, code.co_firstlineno
    frame, line = next((x for x in frames if "kernels" in x[0].f_code.co_filename), frames[0])
    return frame.f_code.co_filename, line
