"""From codes and scales to the bytes of GGUF's blocks. `Format.decode` goes the other way."""

import numpy as np

from .formats import Format


def pack(format: Format, codes: np.ndarray, scales: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Stored rows, from (rows, columns) codes and each run's scale and minimum, (rows, runs, 2).

    `units` is what `scales.block_units` gave.
    """
    rows, codes = len(codes), codes.reshape(-1, format.columns)
    scales, units = scales.reshape(len(codes), -1, 2), units.reshape(-1, 1, 2)
    if format.levels:  # their numbers are stored
        codes = (
            np.searchsorted(format.levels, np.arange(256) - format.zero_point).astype(np.uint8).take(codes)
        )
    if "factors" in (format.row.names or ()):
        factors = np.rint(scales / np.where(units == 0, 1, units)).astype(np.int8).view(np.uint8)
        fields = _wide_fields(format, codes, factors[..., 0], factors[..., 1])
        scale, minimum = units[..., 0], -units[..., 1]
    else:
        fields = _narrow_fields(format, codes)
        scale, minimum = scales[..., 0], scales[..., 1]
    fields |= {"scale": scale.astype(np.float16), "minimum": minimum.astype(np.float16)}
    return np.hstack([fields[name].view(np.uint8) for name, _, _ in format.fields]).reshape(rows, -1)


def _narrow_fields(format: Format, codes: np.ndarray) -> dict[str, np.ndarray]:
    if format.name == "q8_0":
        return {"codes": codes ^ 128}
    fifth_bits = np.packbits(codes & 16, axis=1, bitorder="little")
    return {"codes": _stacked(codes, 4, 16), "fifth_bits": fifth_bits}


def _wide_fields(
    format: Format, codes: np.ndarray, factors: np.ndarray, minimums: np.ndarray
) -> dict[str, np.ndarray]:
    if format.name == "iq4_xs":
        factors = factors + 32
        high_bits = _stacked(factors >> 4, 2, 1)
        return {"codes": _stacked(codes, 4, 16), "factors": _stacked(factors, 4, 1), "high_bits": high_bits}
    if format.name == "q6_k":
        return {"codes": _stacked(codes, 4, 64), "high_bits": _stacked(codes >> 4, 2, 32), "factors": factors}
    # The last four runs' six bits are split: two above those of the first four, and a nibble at the end.
    early, late = (np.hstack([factors[:, runs], minimums[:, runs]]) for runs in (slice(4), slice(4, 8)))
    fields = {
        "codes": _stacked(codes, 4, 32),
        "factors": np.hstack([early | late >> 4 << 6, _stacked(late, 4, 4)]),
    }
    return fields | ({"high_bits": _stacked(codes >> 4, 1, 32)} if format.bits == 5 else {})


def _stacked(values: np.ndarray, bits: int, width: int) -> np.ndarray:
    """The low `bits` of `width` values go into as many bytes, and those of the next `width` above them."""
    layers = (values & (2**bits - 1)).reshape(len(values), -1, 8 // bits, width)
    shifted = layers * (2 ** np.arange(0, 8, bits)).astype(np.uint8)[:, None]
    return np.bitwise_or.reduce(shifted, axis=2).reshape(len(values), -1)
