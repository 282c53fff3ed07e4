"""e^x on a `Vector`. CPUs have no instruction for it, so it is made of a power of two and a short series."""

from .language import inline
from .simd import ROUNDER, Vector, float_bits, fma, from_bits, maximum, minimum, where_less


@inline
def exp(x: Vector) -> Vector:
    """e^x = 2^n * e^r, with n whole and r small enough for a short series. Exactly 0 below -87."""
    clamped = minimum(x, 88.0)
    rounded = fma(clamped, 1.4426950408889634, ROUNDER)
    n = rounded - ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, clamped))  # ln 2 in two parts, to keep r exact
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    return where_less(x, -87.0, 0.0, series * from_bits((float_bits(rounded) + 127) << 23))


@inline
def rough_exp(x: Vector) -> Vector:
    """For x up to 0, to four digits and in half the time: 2^n * 2^r. Exactly 0 below -88.1."""
    power = maximum(x * 1.4426950408889634, -127.0)
    rounded = power + ROUNDER
    r = power - (rounded - ROUNDER)
    series = fma(fma(fma(r, 0.05500893, 0.24221096), r, 0.69328293), r, 1.0)
    return from_bits(float_bits(series) + (float_bits(rounded) << 23))
