"""Compile libraries of kernels to object files: `python -m llamapy.backends.cpu.build NAME...`.

Each file goes to standard output, after its length in eight bytes.

Every entry point gets the same C signature, `int64 f(int64 *arguments, first, last, part, scratch)`,
where the last four are the `Job` of a kernel that takes one.
"""

import gc
import re
import sys
import traceback
from collections.abc import Callable
from itertools import count, product
from typing import Any, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from .abi import Job
from .compile_errors import in_one_line
from .kernels.language import ENTRY, I64, from_words, inline, numba_type
from .pipeline import link
from .target import current_target

RAISED = "a_kernel_can_raise"
C_LIBRARY = {"cosf", "logf", "sinf"}  # all that kernels may call, besides LLVM's intrinsics


def compile_module(functions: list[Callable[..., Any]], scalar: bool = False) -> llvm.ModuleRef:
    """The loops of `scalar` functions stay as they are written: neither vectorised nor unrolled."""
    (module, *others), libraries = zip(*map(_with_c_signature, functions), strict=True)
    for other in others:
        module.link_in(other)
    link(module, libraries)
    names = {function.__name__ for function in functions}
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in names:
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    if scalar:
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(current_target().machine(), tuning)
    passes.getModulePassManager().run(module, passes)

    # The object is loaded without numba, so there is no run time to allocate with or to raise through.
    called = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
    for name, function in product(called - C_LIBRARY, functions):
        if f"@{name}(" in str(module.get_function(function.__name__)) or function is functions[-1]:
            cause = "raise an exception" if name == RAISED else f"call {name}, which is not in C_LIBRARY"
            raise RuntimeError(f"a kernel must not {cause}")
    if scalar and has_vectors(module):
        raise RuntimeError("the compiler vectorised a kernel that is meant to be scalar")
    return module


def has_vectors(module: llvm.ModuleRef) -> bool:
    return bool(re.search(r"<(vscale x )?\d+ x ", str(module)))  # as LLVM spells a vector's type


def _with_c_signature(function: Callable[..., Any]) -> tuple[llvm.ModuleRef, Any]:
    """The entry point, and numba's library with the function that it calls."""
    hints = get_type_hints(function, include_extras=True)
    if len(hints) <= function.__code__.co_argcount:
        raise TypeError("a kernel needs a type annotation for each parameter, and for its result")
    hints.pop("return")
    parameters = tuple(numba_type(hint) for hint in hints.values())
    dispatcher: Any = inline(function)
    dispatcher.compile(parameters)
    compiled = dispatcher.overloads[parameters]
    context, result_type = compiled.target_context, compiled.signature.return_type

    module = context.create_module(function.__name__)
    entry = ir.Function(module, ENTRY, function.__name__)
    builder = ir.IRBuilder(entry.append_basic_block())
    pointer, *job = entry.args
    packed = (builder.load(builder.gep(pointer, [I64(index)])) for index in count())
    arguments = [
        from_words(context, builder, parameter, iter(job) if hint is Job else packed)
        for hint, parameter in zip(hints.values(), parameters, strict=True)
    ]
    callee = context.declare_function(module, compiled.fndesc)
    status, result = context.call_conv.call_function(builder, callee, result_type, parameters, arguments)
    with builder.if_then(status.is_error):  # optimised away, unless the kernel can raise
        builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), RAISED), [])
    returns = result_type is not types.none
    builder.ret(context.cast(builder, result, result_type, types.int64) if returns else I64(0))

    return llvm.parse_assembly(str(module)), compiled.library


def object_file(name: str) -> bytes:
    from .kernels.libraries import entry_points  # in here, since a kernel may have a syntax error

    # Unpacking is cheap only if its shifts and offsets are constants, so a block's loops must unroll.
    has_blocks = name.startswith(("matmul", "attention-q8_0"))
    llvm.set_option("", f"-unroll-threshold={4000 if has_blocks else 300}")
    library = compile_module(entry_points(name), scalar=name.endswith("scalar"))
    return current_target().machine().emit_object(library)


if __name__ == "__main__":
    gc.disable()  # the process is short-lived, and numba makes millions of objects
    sys.modules["scipy.linalg"] = None  # type: ignore[assignment]  # slow to import, and numba would try
    try:
        for code in map(object_file, sys.argv[1:]):
            sys.stdout.buffer.write(len(code).to_bytes(8) + code)
            sys.stdout.flush()
    except Exception as error:
        traceback.print_exc()
        sys.exit(in_one_line(error))
