"""What kernels need beyond numba's Python: pointers, atomics, and a way to define such primitives."""

import operator
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, get_type_hints

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from ....quant.formats import padded
from ..abi import Floats, Rows
from ..pipeline import Pipeline

I32, I64 = ir.IntType(32), ir.IntType(64)
ENTRY = ir.FunctionType(I64, [I64.as_pointer(), I64, I64, I64, I64])

Definition = tuple[types.Type, Callable[..., Any]]  # the result's type, and emit(context, builder, *values)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function into its callers, once for each set of types and constants that they pass."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return njit(forceinline=True, error_model="numpy", pipeline_class=Pipeline, **options)(function)


round_up = inline(padded)


def define(function: Any, definition: Callable[..., Definition | None], *patterns: Any) -> None:
    """Teach numba `function`. `definition` gets the arguments' types, and declines with None."""

    class Typing(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, arguments: tuple[types.Type, ...], keywords: Any) -> Any:
            found = definition(*arguments)
            return found and signature(found[0], *arguments)

    def lower(context: Any, builder: ir.IRBuilder, called: Any, values: Any) -> ir.Value:
        _, emit = definition(*called.args)  # type: ignore[misc]
        result = emit(context, builder, *values)
        return context.get_dummy_value() if called.return_type is types.none else result

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def primitive(definition: Callable[..., Definition | None]) -> Callable[..., Any]:
    define(definition, definition, [types.VarArg(types.Any)])
    return definition


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


# Arguments


def numba_type(hint: Any) -> types.Type:
    if hint in (int, float):
        return types.int64 if hint is int else types.float32
    if hasattr(hint, "__metadata__"):
        return types.CPointer(getattr(types, hint.__metadata__[0]))
    members = [numba_type(member) for member in get_type_hints(hint, include_extras=True).values()]
    return types.BaseTuple.from_types(members, hint)


def from_words(context: Any, builder: ir.IRBuilder, kind: types.Type, words: Iterator[ir.Value]) -> ir.Value:
    """The inverse of `abi.words`."""
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [from_words(context, builder, m, words) for m in kind])
    if isinstance(kind, types.CPointer):
        return builder.inttoptr(next(words), context.get_value_type(kind))
    if kind == types.float32:
        return builder.fptrunc(builder.bitcast(next(words), ir.DoubleType()), ir.FloatType())
    return next(words)


@primitive
def read(tuple_class: Any, array: Any, index: Any) -> Definition:
    """Item `index` of an array of one of `abi`'s flat tuples."""
    kind = numba_type(tuple_class.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, _: Any, array: ir.Value, index: ir.Value) -> ir.Value:
        item = builder.gep(array, [builder.mul(index, I64(len(kind)))])
        words = (builder.load(builder.gep(item, [I64(i)])) for i in count())
        return from_words(context, builder, kind, words)

    return kind, emit


# Pointers


def _advance(pointer: Any, *offset: Any) -> Definition | None:
    if isinstance(pointer, types.CPointer) and types.unliteral(offset[0]) == types.int64:
        return pointer, lambda context, builder, pointer, offset: builder.gep(pointer, [offset])
    return None


define(operator.add, _advance, [types.CPointer, types.Integer])
define(operator.iadd, _advance, [types.CPointer, types.Integer])


def _pointer_to(element: types.Type) -> Callable[..., Any]:
    kind = types.CPointer(element)

    def cast(source: Any) -> Definition:
        how = ir.IRBuilder.bitcast if isinstance(source, types.CPointer) else ir.IRBuilder.inttoptr
        return kind, lambda context, builder, value: how(builder, value, context.get_value_type(kind))

    return primitive(cast)


# Each views a pointer, or an address, as a pointer to its kind of element.
as_floats = _pointer_to(types.float32)
as_halves = _pointer_to(types.uint16)
as_bytes = _pointer_to(types.uint8)
as_words = _pointer_to(types.int32)


@inline
def row(x: Rows, index: int) -> Floats:
    return x.data + index * x.stride


def _prefetcher(locality: int, write: int = 0) -> Callable[..., Any]:
    def emit(context: Any, builder: ir.IRBuilder, pointer: ir.Value) -> None:
        address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(write), I32(locality), I32(1))

    return primitive(lambda pointer: (types.none, emit))


# Each starts fetching a cache line, and any address is safe.
prefetch = _prefetcher(locality=3)
prefetch_to_l2 = _prefetcher(locality=2)  # for more than the first cache holds
prefetch_once = _prefetcher(locality=0)  # and asks the caches not to keep it
prefetch_to_write = _prefetcher(locality=3, write=1)  # and takes it from any other core that has it


# Threads


@primitive
def atomic_read(counter: Any) -> Definition:
    return types.int64, lambda context, builder, counter: builder.load_atomic(counter, "seq_cst", 8)


@primitive
def atomic_add(counter: Any, amount: Any) -> Definition:
    return types.none, lambda context, builder, *values: builder.atomic_rmw("add", *values, "seq_cst")


@primitive
def compare_and_swap(counter: Any, expected: Any, new: Any) -> Definition:
    """Set the counter if it still holds `expected`, and tell whether it did."""
    return types.boolean, lambda context, b, *values: b.extract_value(b.cmpxchg(*values, "seq_cst"), 1)


@primitive
def call(address: Any, *arguments: Any) -> Definition:
    """Call the native function at an address."""

    def emit(context: Any, builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return types.none, emit
