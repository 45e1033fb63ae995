"""Elementary functions of float32 scalars and vectors, right to a few units in the last place.

NaN and infinity behave as in NumPy. The polynomials are minimax fits, lowest power first.
"""

import math
from collections.abc import Sequence

from refrt.providers.jit.codegen.builder import Val, Variable

_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # The high part has few bits, so its multiples are exact.
_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, which then lies in the sum's lowest bits.
_DOUBLE_ROUNDER = 1.5 * 2**52
_EXP_TAIL = (0.499999937, 0.166665212, 0.0416683424, 0.00836866567, 0.0013816818)  # (exp(r) - 1 - r) / r²
_EXP2 = (1.0, 0.693147215, 0.240222349, 0.0555030845, 0.00967186159, 0.00134072346)
_ERF_NEAR = (0.128379159, -0.376125572, 0.112825242, -0.0267939548, 0.00503587197, -0.000622242104)  # erf(x) / x - 1
_LOG2_ERFC = (-0.000990399405, -1.62375372, -0.924890567, -0.144718585, 0.0294317645, -0.00370680651, 0.000211624223)
# The upper tail over t * exp(-x² / 2), in t = 1 / (1 + 0.35 x).
_MILLS = (0.139800208, 0.136697443, 0.143036229, 0.012896858, 0.197979257, -0.165383754, 0.0314171532, 0.00355677734)
_TANH_NEAR = (-0.333332851, 0.133315152, -0.0537451436, 0.020655215, -0.00572162585)  # (tanh(x) / x - 1) / x²
_SIN_NEAR = (-0.166666545, 0.00833215605, -0.000195146318)  # (sin(r) / r - 1) / r²
_COS_NEAR = (1.0, -0.499999997, 0.0416666201, -0.00138866727, 2.43827217e-05)
# (atan(x) / x - 1) / x²
_ATAN_NEAR = (
    -0.333331527,
    0.199937728,
    -0.142110551,
    0.106660037,
    -0.0755221232,
    0.0432118376,
    -0.0163679137,
    0.00292068867,
)
_HALF_PI_LOW = 6.123233995736766e-17  # What the nearest double lacks.
_LARGEST_ANGLE = 2.0**32


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    result = x.f.constant(coefficients[-1], "float")
    for coefficient in reversed(coefficients[:-1]):
        result = x.f.math("fma", result, x, coefficient)
    return result


def _bits(x: Val) -> Val:
    return x.convert("bitcast", "i32")


def _times_power_of_two(x: Val, exponent: Val) -> Val:
    """For an integral float `exponent` from -151 to 129."""
    f = x.f
    if f.target.name == "avx512" and x.lanes == 16:
        everything, rounding = f.constant(-1, "i16"), f.constant(4, "i32")
        return f.call("llvm.x86.avx512.mask.scalef.ps.512", "float", 16, x, exponent, x, everything, rounding)
    whole = (_bits(exponent + _ROUNDER) << 10) >> 10
    half = whole >> 1  # Two factors, since the power itself may be no normal number.
    first, second = (((part + 127) << 23).convert("bitcast", "float") for part in (half, whole - half))
    return x * first * second


def _exp_parts(x: Val) -> tuple[Val, Val]:
    """(e, n) with exp(x) = (1 + e) * 2**n."""
    f = x.f
    n = f.math("fma", x, math.log2(math.e), _ROUNDER) - _ROUNDER
    r = f.math("fma", n, -_LN2_LOW, f.math("fma", n, -_LN2_HIGH, x))
    return f.math("fma", r * r, _polynomial(r, _EXP_TAIL), r), n


def exp(x: Val) -> Val:
    f = x.f
    vanishes = x < -104  # Masked scores come here in bulk, and an underflow costs some CPUs a hundred cycles.
    e, n = _exp_parts(f.select(vanishes, 0, f.at_most(x, 89)))
    return f.select(vanishes, 0, _times_power_of_two(e + 1, n))


def expm1(x: Val) -> Val:
    e, n = _exp_parts(x.f.at_least(x.f.at_most(x, 89), -20))
    return x.f.select(n.equals(0), e, _times_power_of_two(e + 1, n) - 1)


def log(x: Val) -> Val:
    f = x.f
    tiny = x < 2.0**-126
    bits = _bits(f.select(tiny, x * 2.0**24, x))
    exponent = (bits - 0x3F3504F3) >> 23  # Leaves a mantissa between sqrt(1/2) and sqrt(2).
    mantissa = (bits - (exponent << 23)).convert("bitcast", "float")
    n = exponent.convert("sitofp", "float")
    n = f.select(tiny, n - 24, n)
    s = (mantissa - 1) / (mantissa + 1)
    series = f.math("fma", s * s * s, _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9)), s + s)
    result = f.math("fma", n, _LN2_HIGH, f.math("fma", n, _LN2_LOW, series))
    special = f.select(x.equals(0), -math.inf, f.select(x < 0, math.nan, x))
    return f.select((x > 0) & (x < math.inf), result, special)


def log1p(x: Val) -> Val:
    """The logarithm of the rounded sum, corrected by what the rounding took."""
    f, rounded = x.f, x + 1
    return f.select(rounded.equals(1) | x.equals(math.inf), x, log(rounded) * (x / (rounded - 1)))


def sigmoid(x: Val) -> Val:
    small = exp(-abs(x))
    return x.f.select(x > 0, 1, small) / (small + 1)


def tanh(x: Val) -> Val:
    f, size = x.f, abs(x)
    square = x * x
    near = f.math("fma", x * square, _polynomial(square, _TANH_NEAR), x)
    far = 1 - 2 / (_exp2(f.at_most(size, 10) * (2 * math.log2(math.e))) + 1)
    return f.select(size >= 0.625, f.math("copysign", far, x), near)


def erf(x: Val) -> Val:
    f, size = x.f, abs(x)
    near = f.math("fma", x, _polynomial(x * x, _ERF_NEAR), x)
    far = 1 - _exp2(_polynomial(f.at_most(size, 4), _LOG2_ERFC))
    return f.select(size >= 0.875, f.math("copysign", far, x), near)


def normal_cdf(x: Val) -> Val:
    """(1 + erf(x / sqrt(2))) / 2, which keeps its relative precision far into the lower tail."""
    f, size = x.f, abs(x)
    vanishes = ~(size < 13)
    bounded = f.select(vanishes, 0, size)
    t = 1 / f.math("fma", bounded, 0.35, 1)
    tail = f.select(vanishes, 0, _exp2(bounded * bounded * (-0.5 * math.log2(math.e))) * (t * _polynomial(t, _MILLS)))
    return f.select(x < 0, tail, f.select(x.is_nan(), x, 1 - tail))


def _quarter_turned_sine(x: Val, quarters: int, exact: str) -> Val:
    """sin(x + quarters * π/2). Whole quarters are taken off in double precision, and huge angles go to `exact`."""
    f, wide = x.f, x.convert("fpext", "double")
    shifted = f.math("fma", wide, 2 / math.pi, _DOUBLE_ROUNDER)
    whole = shifted - _DOUBLE_ROUNDER
    r = f.math("fma", whole, -_HALF_PI_LOW, f.math("fma", whole, -math.pi / 2, wide)).convert("fptrunc", "float")
    quadrant = shifted.convert("bitcast", "i64").convert("trunc", "i32") + quarters
    square = r * r
    sine = f.math("copysign", f.math("fma", r * square, _polynomial(square, _SIN_NEAR), r), r)
    near = f.select((quadrant & 1).equals(0), sine, _polynomial(square, _COS_NEAR))
    result, huge = Variable(f.select((quadrant & 2).equals(0), near, -near)), abs(x) > _LARGEST_ANGLE
    with f.when(f.any(huge)):
        result.set(f.select(huge, f.math(exact, x), result.get()))
    return result.get()


def sin(x: Val) -> Val:
    return _quarter_turned_sine(x, 0, "sin")


def cos(x: Val) -> Val:
    return _quarter_turned_sine(x, 1, "cos")


def atan(x: Val) -> Val:
    f, size = x.f, abs(x)
    t = f.select(size > 1, 1 / size, size)
    near = f.math("fma", t * (t * t), _polynomial(t * t, _ATAN_NEAR), t)
    return f.math("copysign", f.select(size > 1, math.pi / 2 - near, near), x)


def _exp2(x: Val) -> Val:
    """For a modest `x` that is no NaN."""
    shifted = x + _ROUNDER
    fraction = _polynomial(x - (shifted - _ROUNDER), _EXP2)
    return (_bits(fraction) + (_bits(shifted) << 23)).convert("bitcast", "float")
