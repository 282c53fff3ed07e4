"""`Vector`, a small (rows, lanes) array that lives in registers. The only file that names instructions.

A vector holds float32 or int32, and its shape is a compile-time constant: `lanes` is 1 or a multiple of
16. Arithmetic broadcasts as in NumPy, so (4, 1) * (1, 32) is the (4, 32) outer product from which every
matrix product here is built. Each operation expands to one instruction for each register.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from ..abi import Bytes, Floats
from ..target import current_target
from .language import I64, Definition, call_llvm, define, inline, prefetch, prefetch_once, primitive

Vector = Any  # in annotations
I8, I16, I32 = map(ir.IntType, (8, 16, 32))

_TARGET = current_target()
_SET = _TARGET.instruction_set
_ARM = llvm.get_process_triple().startswith(("aarch64", "arm64"))
_AMD = _TARGET.is_amd  # the only make on which `prefetch_once` is known to help
_HAS_FMA = _ARM or _TARGET.has("fma")
_HAS_HALVES = _ARM or _TARGET.has("f16c")

# Lanes in a register, and the shapes of the running sums that fill the registers without spilling.
# The tall one is for integers that need no unpacking.
_WIDTH, TILE_LANES, FLOAT_TILE_ROWS, INTEGER_TILE_ROWS, TALL_TILE_ROWS = {
    "avx512-vnni": (16, 32, 8, 6, 6),
    "avx-vnni": (8, 16, 6, 4, 6),
    "avx2": (8, 16, 6, 4, 4),
    "neon": (4, 16, 4, 3, 3),
    "portable": (4, 16, 2, 2, 2),
}[_SET]
DOT_TAKES_FULL_BYTES = _SET.endswith("vnni")  # see `dot_unsigned`
DOT_ADDS_PAIRS_FIRST = _SET in ("avx2", "portable")  # see `dot_pairs`
MULTIPLIES_BF16 = _TARGET.multiplies_bf16  # see `dot_bf16`
LONG_JOB = 8 if _SET == "avx2" else 24  # tokens. From here on, arithmetic is a matmul's limit, and not memory
FETCH_DISTANCE = 6144  # bytes; see `fetch_ahead`

_FLOATS, _INTS = ir.VectorType(ir.FloatType(), _WIDTH), ir.VectorType(I32, _WIDTH)
_SHORTS, _BYTES = ir.VectorType(I16, 2 * _WIDTH), ir.VectorType(I8, 4 * _WIDTH)


class VectorType(types.Type):
    """An array of registers, row by row. With one lane, a row is one register full of copies."""

    def __init__(self, dtype: types.Type, rows: int, lanes: int) -> None:
        self.dtype, self.rows, self.lanes = dtype, rows, lanes
        self.register = _FLOATS if dtype == types.float32 else _INTS
        self.columns = max(1, lanes // _WIDTH)
        super().__init__(f"Vector({dtype}, {rows}, {lanes})")

    def places(self) -> list[tuple[int, int]]:
        return list(product(range(self.rows), range(self.columns)))

    def get(self, builder: ir.IRBuilder, vector: ir.Value, row: int, column: int) -> ir.Value:
        return builder.extract_value(vector, row % self.rows * self.columns + column % self.columns)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.ArrayType(kind.register, kind.rows * kind.columns))


def _shuffle(builder: ir.IRBuilder, value: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(value, value, ir.VectorType(I32, len(lanes))(lanes))


def _splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return _shuffle(builder, single, [0] * _WIDTH)


def _all(kind: ir.VectorType, number: float) -> ir.Constant:
    return kind([number] * kind.count)


# Memory


@primitive
def zeros(rows: Any, lanes: Any) -> Definition:
    kind = VectorType(types.float32, rows.literal_value, lanes.literal_value)
    return kind, lambda context, *_: context.get_value_type(kind)(None)


@primitive
def lane_numbers(lanes: Any) -> Definition:
    """0.0, 1.0, 2.0 and so on."""
    kind = VectorType(types.float32, 1, lanes.literal_value)
    registers = [_FLOATS([*range(start, start + _WIDTH)]) for start in range(0, kind.lanes, _WIDTH)]
    return kind, lambda context, builder, _: cgutils.pack_array(builder, registers)


@primitive
def load(pointer: Any, lanes: Any, rows: Any = None, stride: Any = None) -> Definition:
    """`rows` runs (one by default) of `lanes` elements, `stride` elements apart.

    Halves become floats, and bytes integers.
    """
    dtype = types.int32 if pointer.dtype in (types.int32, types.uint8) else types.float32
    kind = VectorType(dtype, rows.literal_value if rows else 1, lanes.literal_value)
    halves, single_bytes = pointer.dtype == types.uint16, pointer.dtype == types.uint8

    def emit(
        context: Any, builder: ir.IRBuilder, pointer: Any, _: Any, __: Any = None, stride: Any = None
    ) -> Any:
        registers = []
        for address in _addresses(builder, kind, pointer, stride):
            value = builder.load(address, align=1)
            value = _splat(builder, value) if kind.lanes == 1 else value
            value = builder.zext(value, _INTS) if single_bytes else value
            registers.append(_from_halves(builder, value) if halves else value)
        return cgutils.pack_array(builder, registers)

    return kind, emit


@primitive
def store(pointer: Any, vector: Any, stride: Any = None) -> Definition:
    """The inverse of `load`. Floats are rounded to halves, and integers cut to bytes, if the pointer asks."""
    element = pointer.dtype

    def emit(context: Any, builder: ir.IRBuilder, pointer: Any, registers: Any, stride: Any = None) -> None:
        for place, address in zip(vector.places(), _addresses(builder, vector, pointer, stride), strict=True):
            value = vector.get(builder, registers, *place)
            if element == types.uint16:
                value = _to_halves(builder, value)
            elif element == types.uint8:
                value = builder.trunc(value, ir.VectorType(I8, _WIDTH))
            value = builder.extract_element(value, I32(0)) if vector.lanes == 1 else value
            builder.store(value, address, align=1)

    return types.none, emit


@inline
def fetch_ahead(reading: Bytes, size: int, once: bool) -> None:
    """While reading `size` bytes of a stream, fetch as many over a memory page on, where the hardware's
    own prefetcher does not look. Keep `size` to a few cache lines: a burst of prefetches stalls the core.

    Weights that are read only `once` had better not push everything else out of the caches.
    """
    for line in range(0, size, 64):
        if once and _AMD:
            prefetch_once(reading + FETCH_DISTANCE + line)
        else:
            prefetch(reading + FETCH_DISTANCE + line)


def _addresses(builder: ir.IRBuilder, kind: VectorType, pointer: ir.Value, stride: Any) -> list[ir.Value]:
    unit = pointer.type if kind.lanes == 1 else ir.VectorType(pointer.type.pointee, _WIDTH).as_pointer()
    starts = [builder.gep(pointer, [builder.mul(stride or I64(0), I64(row))]) for row in range(kind.rows)]
    addresses = (builder.gep(starts[row], [I64(column * _WIDTH)]) for row, column in kind.places())
    return [builder.bitcast(address, unit) for address in addresses]


def _from_halves(b: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    if _HAS_HALVES:
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), _WIDTH)), _FLOATS)
    bits = b.sext(halves, _INTS)
    moved = b.shl(b.and_(bits, _all(_INTS, 0x7FFF)), _all(_INTS, 13))
    # Multiplying corrects the exponent's bias, for subnormals too.
    finite = b.bitcast(b.fmul(b.bitcast(moved, _FLOATS), _all(_FLOATS, 2.0**112)), _INTS)
    special = b.icmp_signed(">=", moved, _all(_INTS, 0x7C00 << 13))
    magnitude = b.select(special, b.or_(moved, _all(_INTS, 0x7F800000)), finite)
    return b.bitcast(b.or_(magnitude, b.and_(bits, _all(_INTS, -(2**31)))), _FLOATS)


def _to_halves(b: ir.IRBuilder, floats: ir.Value) -> ir.Value:
    """For values within a half's range, or NaN."""
    shorts = ir.VectorType(I16, _WIDTH)
    if _HAS_HALVES:
        return b.bitcast(b.fptrunc(floats, ir.VectorType(ir.HalfType(), _WIDTH)), shorts)
    bits = b.bitcast(floats, _INTS)
    size = b.and_(bits, _all(_INTS, 0x7FFFFFFF))
    odd = b.and_(b.lshr(size, _all(_INTS, 13)), _all(_INTS, 1))  # ties go to even
    normal = b.lshr(b.add(b.add(size, odd), _all(_INTS, 0xFFF - (112 << 23))), _all(_INTS, 13))
    # Beside 0.5, a float's last bit is worth what a subnormal half's is, so the addition does the rounding.
    subnormal = b.bitcast(b.fadd(b.bitcast(size, _FLOATS), _all(_FLOATS, 0.5)), _INTS)
    half = b.select(b.icmp_signed("<", size, _all(_INTS, 113 << 23)), subnormal, normal)
    half = b.select(b.icmp_signed(">", size, _all(_INTS, 0x7F800000)), _all(_INTS, 0x7E00), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, _all(_INTS, 16)), _all(_INTS, 0x8000))), shorts)


# Arithmetic


def _broadcasting(
    instruction: Callable[..., ir.Value], dtype: Any = None
) -> Callable[..., Definition | None]:
    """Spread an instruction over vectors and scalars. The result has the vectors' dtype by default."""

    def definition(*kinds: Any) -> Definition | None:
        vectors = [kind for kind in kinds if isinstance(kind, VectorType)]
        if not vectors:
            return None
        given = vectors[0].dtype
        result = VectorType(dtype or given, max(v.rows for v in vectors), max(v.lanes for v in vectors))
        fit = all(v.rows in (1, result.rows) and v.lanes in (1, result.lanes) for v in vectors)
        if not fit or any(v.dtype != given for v in vectors):
            return None

        def emit(context: Any, builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
            def operand(kind: Any, value: ir.Value, place: tuple[int, int]) -> ir.Value:
                if isinstance(kind, VectorType):
                    return kind.get(builder, value, *place)
                return _splat(builder, context.cast(builder, value, types.unliteral(kind), given))

            operands = ([operand(*x, at) for x in zip(kinds, values, strict=True)] for at in result.places())
            return cgutils.pack_array(builder, [instruction(builder, *registers) for registers in operands])

        return result, emit

    return definition


def _elementwise(instruction: Callable[..., ir.Value]) -> Callable[..., Any]:
    return primitive(_broadcasting(instruction))


def _add(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.fadd(x, y) if x.type == _FLOATS else b.add(x, y)


def _multiply(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.fmul(x, y) if x.type == _FLOATS else b.mul(x, y)


def _negative(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return b.fsub(_all(_FLOATS, -0.0), x) if x.type == _FLOATS else b.neg(x)


def _less(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.fcmp_ordered("<", x, y) if x.type == _FLOATS else b.icmp_signed("<", x, y)


def _maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(_less(b, x, y), y, x)


for _operator, _instruction in {
    operator.add: _add,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: _multiply,
    operator.truediv: ir.IRBuilder.fdiv,
    operator.and_: ir.IRBuilder.and_,
    operator.or_: ir.IRBuilder.or_,
    operator.xor: ir.IRBuilder.xor,
    operator.lshift: ir.IRBuilder.shl,
    operator.rshift: ir.IRBuilder.lshr,
}.items():
    define(_operator, _broadcasting(_instruction), [VectorType, types.Any], [types.Number, VectorType])
define(operator.neg, _broadcasting(_negative), [VectorType])

# Both keep a NaN in their first operand, so that a damaged weight shows in the logits.
maximum = _elementwise(_maximum)
minimum = _elementwise(lambda b, x, y: b.select(_less(b, y, x), y, x))
where_less = _elementwise(lambda b, x, y, then, otherwise: b.select(_less(b, x, y), then, otherwise))
to_float = primitive(_broadcasting(lambda b, x: b.sitofp(x, _FLOATS), types.float32))
to_integer = primitive(_broadcasting(lambda b, x: b.fptosi(x, _INTS), types.int32))  # towards zero
float_bits = primitive(_broadcasting(lambda b, x: b.bitcast(x, _INTS), types.int32))
from_bits = primitive(_broadcasting(lambda b, x: b.bitcast(x, _FLOATS), types.float32))
from_half_bits = primitive(
    _broadcasting(lambda b, x: _from_halves(b, b.trunc(x, ir.VectorType(I16, _WIDTH))), types.float32)
)
sqrt = _elementwise(lambda b, x: call_llvm(b, f"llvm.sqrt.v{_WIDTH}f32", _FLOATS, x))


def _fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """x * y + total"""
    if _HAS_FMA:
        return call_llvm(b, f"llvm.fma.v{_WIDTH}f32", _FLOATS, x, y, total)
    return b.fadd(b.fmul(x, y), total)


fma = _elementwise(_fma)


@_elementwise
def fma_in_place(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """For a running sum. Left to choose, the compiler overwrites x, and must then copy each sum back."""
    if _WIDTH < 16:
        return _fma(b, x, y, total)
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    return b.asm(signature, "vfmadd231ps $1, $2, $0", "=v,v,v,0", [x, y, total], side_effect=False)


@_elementwise
def dot_unsigned(b: ir.IRBuilder, codes: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    """In each lane, total + the dot product of four unsigned bytes with four signed ones in -127..127.

    Unless `DOT_TAKES_FULL_BYTES`, a code may be 127 at most.
    """
    if DOT_TAKES_FULL_BYTES:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * _WIDTH}"
        return call_llvm(b, name, _INTS, total, b.bitcast(codes, _BYTES), b.bitcast(x, _BYTES))
    if _SET == "neon":
        return _neon_dot(b, codes, x, total)
    return _add_pairs(b, _pairs(b, codes, x), total)


@_elementwise
def dot_signed(b: ir.IRBuilder, codes: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    """The same for signed codes, where `dot_unsigned` cannot take whole bytes."""
    if _SET == "neon":
        return _neon_dot(b, codes, x, total)
    if _SET == "avx2":  # move each code's sign over to its activation
        signs = b.bitcast(codes, _BYTES)
        name = "llvm.x86.avx2.psign.b"
        codes, x = (call_llvm(b, name, _BYTES, b.bitcast(v, _BYTES), signs) for v in (codes, x))
    return _add_pairs(b, _pairs(b, codes, x), total)


@_elementwise
def dot_pairs(b: ir.IRBuilder, codes: ir.Value, x: ir.Value, pairs: ir.Value) -> ir.Value:
    """The first half of `dot_unsigned` where `DOT_ADDS_PAIRS_FIRST`: a lane holds two sums of 16 bits.
    Small codes leave room to add several products there, before one `add_pairs` does the second half."""
    return _in_order(b, b.bitcast(b.add(b.bitcast(pairs, _SHORTS), _pairs(b, codes, x)), _INTS))


def _neon_dot(b: ir.IRBuilder, codes: ir.Value, x: ir.Value, total: ir.Value) -> ir.Value:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return call_llvm(b, name, _INTS, total, b.bitcast(codes, _BYTES), b.bitcast(x, _BYTES))


def _pairs(b: ir.IRBuilder, codes: ir.Value, x: ir.Value) -> ir.Value:
    """Neighbouring bytes' products, added in 16 bits. Only AVX2 takes the codes as unsigned."""
    if _SET == "avx2":
        return call_llvm(b, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, *(b.bitcast(v, _BYTES) for v in (codes, x)))
    return b.add(*map(b.mul, *(_signed_halves(b, b.bitcast(v, _SHORTS)) for v in (codes, x)), strict=True))


def _add_pairs(b: ir.IRBuilder, pairs: ir.Value, total: ir.Value) -> ir.Value:
    if _SET == "avx2":
        sums = call_llvm(b, "llvm.x86.avx2.pmadd.wd", _INTS, b.bitcast(pairs, _SHORTS), _all(_SHORTS, 1))
        return _in_order(b, b.add(total, sums))
    return b.add(total, b.add(*_signed_halves(b, b.bitcast(pairs, _INTS))))


add_pairs = _elementwise(_add_pairs)


def look_up(table: list[int]) -> Callable[..., Any]:
    """An operation that replaces each byte, which must be below 16, with that entry of the table."""

    def shuffle(b: ir.IRBuilder, codes: ir.Value) -> ir.Value:
        indices, entries = b.bitcast(codes, _BYTES), _BYTES(table * (_WIDTH // 4))
        if _SET == "portable":
            found = _all(_BYTES, 0)
            for index, entry in enumerate(table):
                found = b.select(
                    b.icmp_signed("==", indices, _all(_BYTES, index)), _all(_BYTES, entry), found
                )
        else:
            names = {4: "aarch64.neon.tbl1.v16i8", 8: "x86.avx2.pshuf.b", 16: "x86.avx512.pshuf.b.512"}
            found = call_llvm(b, f"llvm.{names[_WIDTH]}", _BYTES, entries, indices)
        return b.bitcast(found, _INTS)

    return _elementwise(shuffle)


def gather_from(table: list[int]) -> Callable[..., Any]:
    """An operation that replaces each lane with that entry of the table, whose length is a power of two.

    AVX-512 picks from a small table in registers. Otherwise the lanes are loaded one by one: x86 has an
    instruction for that, but on a Zen 3 it can take twice as long.
    """
    kind = ir.ArrayType(I32, len(table))

    def pick(b: ir.IRBuilder, indices: ir.Value, entries: list[int] = table) -> ir.Value:
        half = len(entries) // 2
        if half == _WIDTH:
            low, high = _INTS(entries[:half]), _INTS(entries[half:])
            return call_llvm(b, "llvm.x86.avx512.vpermi2var.d.512", _INTS, low, indices, high)
        is_high = b.icmp_signed("!=", b.and_(indices, _all(_INTS, half)), _all(_INTS, 0))
        return b.select(is_high, pick(b, indices, entries[half:]), pick(b, indices, entries[:half]))

    def gather(b: ir.IRBuilder, indices: ir.Value) -> ir.Value:
        name = f"table_{hash(tuple(table))}"
        entries = b.module.globals.get(name) or cgutils.global_constant(b.module, name, kind(table))
        found = indices
        for lane in map(I32, range(_WIDTH)):
            entry = b.load(b.gep(entries, [I32(0), b.extract_element(indices, lane)]))
            found = b.insert_element(found, entry, lane)
        return found

    return _elementwise(pick if _WIDTH == 16 and len(table) <= 256 else gather)


def _in_order(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """No instruction, but it keeps the products in order. Started early, they would not fit 16 registers."""
    signature = ir.FunctionType(_INTS, [_INTS])
    return b.asm(signature, "", "=x,0", [value], side_effect=True) if _SET == "avx2" else value


def _signed_halves(b: ir.IRBuilder, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The low and the high half of each integer, sign-extended."""
    bits = _all(value.type, value.type.element.width // 2)
    return b.ashr(b.shl(value, bits), bits), b.ashr(value, bits)


# Only where `MULTIPLIES_BF16`. A float's place then holds two bf16 numbers, each the top half of a float.


@_elementwise
def dot_bf16(b: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """In each lane, total + the dot product of two pairs."""
    pairs = b.bitcast(x, _INTS), b.bitcast(y, _INTS)
    return call_llvm(b, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)


@_elementwise
def join_bf16(b: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Two registers rounded to bf16, end to end."""
    return b.bitcast(call_llvm(b, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _SHORTS, second, first), _FLOATS)


@inline
def narrow(out: Floats, values: Floats, count: int) -> None:
    """Round floats to bf16, in half the room. This works in place."""
    for i in range(0, count, 32):
        store(out + i // 2, join_bf16(load(values + i, 16), load(values + i + 16, 16)))


def _reduction(combine: Callable[..., ir.Value]) -> Callable[..., Any]:
    """Combine each row's lanes: (rows, lanes) gives (rows, 1)."""

    def definition(vector: Any) -> Definition:
        def emit(context: Any, builder: ir.IRBuilder, registers: ir.Value) -> ir.Value:
            results = []
            for row in range(vector.rows):
                value = vector.get(builder, registers, row, 0)
                for column in range(1, vector.columns):
                    value = combine(builder, value, vector.get(builder, registers, row, column))
                for distance in (d for d in (8, 4, 2, 1) if d < _WIDTH):
                    swapped = _shuffle(builder, value, [i ^ distance for i in range(_WIDTH)])
                    value = combine(builder, value, swapped)
                results.append(value)
            return cgutils.pack_array(builder, results)

        return VectorType(vector.dtype, vector.rows, 1), emit

    return primitive(definition)


sum_lanes = _reduction(_add)
max_lanes = _reduction(_maximum)


@primitive
def scalar(vector: Any) -> Definition:
    """The number in a (1, 1) vector."""
    return vector.dtype, lambda context, b, value: b.extract_element(vector.get(b, value, 0, 0), I32(0))


@primitive
def pause() -> Definition:
    """Tell the core that this thread is only waiting."""
    name, *operands = ("llvm.aarch64.hint", I32(1)) if _ARM else ("llvm.x86.sse2.pause",)
    known = _ARM or llvm.get_process_triple().startswith("x86_64")
    return types.none, lambda context, builder: known and call_llvm(builder, name, ir.VoidType(), *operands)


ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which is left in the low bits
