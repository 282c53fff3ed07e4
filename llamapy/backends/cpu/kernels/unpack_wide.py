"""Reading the formats with blocks of 256 columns and no grid: K, ternary and IQ4_XS."""

from ....quant.formats import BLOCK, Format
from ..abi import Bytes
from .fields import FIFTH_BITS, NIBBLES, Unpacker, from_bit, half_reader, level_codes, offsets, words
from .language import inline
from .simd import DOT_TAKES_FULL_BYTES, Vector, load, to_float

EVEN_BYTES = 0x00FF00FF
POWERS_OF_3 = 0x511B090301  # 1, 3, 9, 27 and 81, a byte each


def wide_unpacker(format: Format) -> Unpacker:
    factors_at, high_bits_at = offsets(format, "factors", "high_bits")
    scale, minimum, levels = half_reader(format, "scale"), half_reader(format, "minimum"), level_codes(format)

    @inline
    def q2_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 128 columns, the lowest two bits of the bytes are the first 32."""
        return (words(block, i // 32 * 8 + i % 8, row, lanes) >> (i // 8 % 4 * 2)) & 0x03030303

    @inline
    def q2_k_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return scale(block, run, row, lanes) * to_float(
            from_bit(block + factors_at, run * 8, row, lanes) & 15
        )

    @inline
    def q2_k_minimum(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        factor = from_bit(block + factors_at, run * 8 + 4, row, lanes) & 15
        return minimum(block, run, row, lanes) * -1.0 * to_float(factor)

    @inline
    def high_bit(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Each byte of the high bits has one bit for each 32 columns. It comes lowest."""
        return words(block + high_bits_at, i % 8, row, lanes) >> (i // 8)

    @inline
    def q3_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        return q2_k(block, i, row, lanes) | ((high_bit(block, i, row, lanes) << 2) & 0x04040404)

    @inline
    def q3_k_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        """Two words have the factors' low nibbles, and the third their top two bits."""
        low = from_bit(block + factors_at, run % 8 * 8 + run // 8 * 4, row, lanes) & 15
        high = words(block + factors_at, 2, row, lanes) >> (run % 4 * 8 + run // 4 * 2)
        return scale(block, run, row, lanes) * (to_float(low | ((high << 4) & 48)) - 32.0)

    @inline
    def q4_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 64 columns, the low nibbles are the first 32."""
        return (words(block, i // 16 * 8 + i % 8, row, lanes) >> (i // 8 % 2 * 4)) & NIBBLES

    @inline
    def q5_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        return q4_k(block, i, row, lanes) | ((high_bit(block, i, row, lanes) << 4) & FIFTH_BITS)

    @inline
    def six_bit_factor(block: Bytes, word: int, run: int, row: int, lanes: int) -> Vector:
        """Word 0 is for scales and 1 for minimums. The first four runs have a byte's low six bits each.
        The others have those bytes' top two bits, above a nibble of word 2."""
        byte = words(block + factors_at, word, row, lanes) >> (run % 4 * 8)
        nibble = words(block + factors_at, 2, row, lanes) >> (run % 4 * 8 + word * 4)
        late = -(run // 4)  # all ones or none: around a branch, the compiler would spill the sums
        return to_float((byte & (63 & ~late)) | (nibble & (15 & late)) | ((byte >> 2) & (48 & late)))

    @inline
    def k_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return scale(block, run, row, lanes) * six_bit_factor(block, 0, run, row, lanes)

    @inline
    def k_minimum(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return minimum(block, run, row, lanes) * -1.0 * six_bit_factor(block, 1, run, row, lanes)

    @inline
    def q4_k_unshifted(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Where a code may fill its byte, a high nibble can stay where it is. Its scale makes up for that."""
        return words(block, i // 16 * 8 + i % 8, row, lanes) & (NIBBLES << (i // 8 % 2 * 4))

    @inline
    def unshifted_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        return k_scale(block, run, row, lanes) * (1 - run % 2 * 15 / 16)  # without a branch, as above

    @inline
    def q6_k(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 128 columns, the low nibbles are the first 64, and a byte of high bits serves four."""
        low = words(block, i // 32 * 16 + i % 16, row, lanes) >> (i // 16 % 2 * 4)
        high = words(block + high_bits_at, i // 32 * 8 + i % 8, row, lanes) >> (i // 8 % 4 * 2)
        return (low & NIBBLES) | ((high << 4) & 0x30303030)

    @inline
    def q6_k_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        byte = from_bit(block + factors_at, run * 8, row, lanes) & 255
        return scale(block, run, row, lanes) * (to_float(byte ^ 128) - 128.0)  # the factor is signed

    @inline
    def iq4_xs(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """Of every 32 columns, the low nibbles are the first 16."""
        return levels((words(block, i // 8 * 4 + i % 4, row, lanes) >> (i // 4 % 2 * 4)) & NIBBLES)

    @inline
    def iq4_xs_scale(block: Bytes, run: int, row: int, lanes: int) -> Vector:
        low = (words(block + factors_at, 0, row, lanes) >> (run * 4)) & 15
        high = load(block + high_bits_at + run // 4 * BLOCK + row, lanes) >> (run % 4 * 2)
        return scale(block, run, row, lanes) * (to_float(low | ((high << 4) & 48)) - 32.0)

    @inline
    def tq1_0(block: Bytes, i: int, row: int, lanes: int) -> Vector:
        """A byte is a fraction in base 3, so multiplying by 3 pushes a digit out of its top. Eight words
        have the first 160 columns, four the next 80, and one the last 16."""
        first, word_count, start = (0, 8, 0) if i < 40 else (8, 4, 40) if i < 60 else (12, 1, 60)
        fractions = words(block, first + ((i - start) & (word_count - 1)), row, lanes)
        power = (POWERS_OF_3 >> ((i - start) // word_count * 8)) & 255
        even = (((fractions & EVEN_BYTES) * power) & EVEN_BYTES) * 3
        odd = ((((fractions >> 8) & EVEN_BYTES) * power) & EVEN_BYTES) * 3
        return ((even >> 8) & 0x00030003) | (odd & 0x03000300)

    return {
        "q2_k": Unpacker(q2_k, q2_k_scale, q2_k_minimum),
        "q3_k": Unpacker(q3_k, q3_k_scale, minimum),
        "q4_k": Unpacker(q4_k_unshifted, unshifted_scale, k_minimum)
        if DOT_TAKES_FULL_BYTES
        else Unpacker(q4_k, k_scale, k_minimum),
        "q5_k": Unpacker(q5_k, k_scale, k_minimum),
        "q6_k": Unpacker(q6_k, q6_k_scale, minimum),
        "iq4_xs": Unpacker(iq4_xs, iq4_xs_scale, minimum),
        "tq1_0": Unpacker(tq1_0, scale, minimum),
        "tq2_0": Unpacker(q2_k, scale, minimum),
    }[format.name]
