"""Compile one library of kernels to an object file: `python -m llamapy.backends.cpu.build NAME > FILE`.

Every entry point gets the same C signature, `int64 f(int64 *arguments, first, last, part, scratch)`,
where the last four are the `Job` of a kernel that takes one.
"""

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
from .target import current_target

RAISED = "a_kernel_can_raise"
C_LIBRARY = {"cosf", "logf", "sinf"}  # all that kernels may call, besides LLVM's intrinsics


def compile_module(functions: list[Callable[..., Any]], scalar: bool = False) -> llvm.ModuleRef:
    """The loops of `scalar` functions stay as they are written: neither vectorised nor unrolled."""
    module, *others = (_with_c_signature(function) for function in functions)
    for other in others:
        module.link_in(other)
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


def _with_c_signature(function: Callable[..., Any]) -> llvm.ModuleRef:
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

    linked = llvm.parse_assembly(str(module))
    linked.link_in(llvm.parse_assembly(compiled.library.get_llvm_str()))
    return linked


if __name__ == "__main__":
    if sys.argv[1].startswith("matmul"):
        # Unpacking is cheap only if its shifts and offsets are constants, so a block's loops must unroll.
        llvm.set_option("", "-unroll-threshold=1500")
    try:
        from .kernels.libraries import entry_points  # in here, since a kernel may have a syntax error

        library = compile_module(entry_points(sys.argv[1]), scalar=sys.argv[1].endswith("scalar"))
    except Exception as error:
        traceback.print_exc()
        sys.exit(in_one_line(error))
    sys.stdout.buffer.write(current_target().machine().emit_object(library))
