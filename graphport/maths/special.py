"""Special functions in standard ops. Those marked `in_double` work in float64, whatever they are given."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from graphport.ir import Iteration, Tensor, any_of, constant, loop, ones_like, op, own_op, where, widened, zeros_like
from graphport.maths import elementary
from graphport.maths.polynomials import polynomial

_FAR = 10  # from here on, the asymptotic series reach full precision
_MOST_TERMS = 100_000
_EXACT_SCALE = 2.0**120  # makes a whole number of any rounding error near 1
_TINY = 1e-300  # stands in for a zero denominator in a continued fraction


def in_double(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def in_float64(*inputs: Tensor, **options: object) -> Tensor:
        return function(*(x.astype(np.float64) for x in inputs), **options).astype(inputs[0].dtype)

    return in_float64


@own_op(tensorflow="Atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of (x, y). As an op, it has a leaner gradient than its formula."""
    return elementary.atan2(y, x)


# The error function's family


@own_op(tensorflow="Erfc")
def erfc(x: Tensor) -> Tensor:
    """1 - erf(x), with its precision in the tail."""
    z = widened(x)
    _, size = elementary.sign_and_size(z)
    t = 2 / (2 + op.Min(size, 26))
    exponent = polynomial(t * (28 / 13) - 15 / 13, _erfc_polynomial(z.dtype.itemsize)) - z * z
    tail = 2 / (2 + size) * op.Exp(exponent)
    return where(z < 0, 2 - tail, tail).astype(x.dtype)


@functools.cache
def _erfc_polynomial(itemsize: int) -> list[float]:
    """p such that erfc(x) = t·exp(p - x²), where t = 2 / (2 + x) is mapped onto [-1, 1] for x up to 26."""

    def smooth(point: float) -> float:
        t = (13 * point + 15) / 28
        x = 2 / t - 2
        return math.log(math.erfc(x) * math.exp(x * x) / t)

    return elementary.fitted_polynomial(smooth, degree=22 if itemsize == 8 else 10)


def normal_cdf(x: Tensor) -> Tensor:
    return erfc(x * -math.sqrt(0.5)) / 2


@in_double
def ndtri(p: Tensor) -> Tensor:
    """The normal distribution's quantiles: Hastings's approximation, then two steps of Halley's method."""
    side, _ = elementary.sign_and_size(0.5 - p)
    tail = where(side > 0, p, 1 - p)
    t = op.Sqrt(-2 * op.Log(tail))
    z = polynomial(t, [2.515517, 0.802853, 0.010328]) / polynomial(t, [1, 1.432788, 0.189269, 0.001308]) - t
    for _ in range(2):
        step = (normal_cdf(z) - tail) * math.sqrt(2 * math.pi) * op.Exp(z * z / 2)
        z = z - step / (1 + z * step / 2)
    return where(tail.eq(0), -np.inf, _zero_where(p.eq(0.5), z)) * side


@in_double
def erfinv(x: Tensor) -> Tensor:
    sign, size = elementary.sign_and_size(x)
    y = ndtri((1 - size) / 2) * -math.sqrt(0.5) * sign
    # 1 - |x| drops the digits of a small x. A step of Newton's method brings them back.
    step = (op.Erf(y) - x) * (math.sqrt(math.pi) / 2) * op.Exp(y * y)
    return where(size < 0.5, y - step, y)


# The gamma function's family


@functools.cache
def _bernoulli(n: int) -> Fraction:
    if n == 0:
        return Fraction(1)
    return -sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n)) / Fraction(n + 1)


def _even_bernoulli(divisor: Callable[[int], int], count: int = 7) -> list[float]:
    return [float(_bernoulli(n) / divisor(n)) for n in range(2, 2 * count + 1, 2)]


def _stirling_rest(z: Tensor) -> Tensor:
    return polynomial(1 / (z * z), _even_bernoulli(lambda n: n * (n - 1))) / z


@in_double
def lgamma(x: Tensor) -> Tensor:
    """log |Γ(x)|: Stirling's series, after a reflection if x is negative and a shift if it is small."""
    y = where(x < 0, 1 - x, x)
    z = where(y < _FAR, y + _FAR, y)
    rising_factorial = math.prod((y + k for k in range(1, _FAR)), start=y)  # Γ(y + _FAR) / Γ(y)
    shift = where(y < _FAR, op.Log(rising_factorial), 0)
    direct = (z - 0.5) * op.Log(z) - z + math.log(2 * math.pi) / 2 + _stirling_rest(z) - shift
    reflected = math.log(math.pi) - op.Log(op.Sin(math.pi * abs(x - op.Round(x)))) - direct
    result = where(x < 0, reflected, _zero_where(x.eq(1) | x.eq(2), direct))
    return where(op.IsInf(x), np.inf, result)


@in_double
def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`, by the same steps."""
    y = where(x < 0, 1 - x, x)
    z = y + _FAR
    inverse_square = 1 / (z * z)
    direct = op.Log(z) - 0.5 / z - inverse_square * polynomial(inverse_square, _even_bernoulli(lambda n: n))
    direct = direct - sum((1 / (y + k) for k in range(1, _FAR)), 1 / y)
    reflected = direct - math.pi / op.Tan(math.pi * (x - op.Round(x)))
    at_negative = where(_is_whole(x), np.nan, reflected)
    return where(x > 0, direct, where(x.eq(0), -np.inf, at_negative))


@in_double
def zeta(x: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's Σ (q + k)⁻ˣ: the first terms one by one, and the rest by the Euler-Maclaurin formula."""
    x, q = _broadcast(x, q)

    def add(k: Tensor, total: Tensor, w: Tensor) -> Iteration:
        return (k < _FAR) | any_of(w < _FAR), [total + w**-x, w + 1], []

    total, w = loop(add, [zeros_like(q), where(q > -_MOST_TERMS, q, np.nan)], trips=_MOST_TERMS + _FAR)
    series = w / (x - 1) + 0.5
    rising = x / w
    for n, coefficient in enumerate(_even_bernoulli(math.factorial, 10), 1):
        series = series + coefficient * rising
        rising = rising * (x + (2 * n - 1)) * (x + 2 * n) / (w * w)
    next_term = w**-x
    result = total + where(next_term.eq(0), 0, next_term * series)
    at_pole = where(_is_whole(x / 2), np.inf, constant(np.nan, x.dtype))
    between_poles = where(_is_whole(x), result, np.nan)  # a negative number has only whole powers
    result = where(q > 0, result, where(_is_whole(q), at_pole, between_poles))
    return where(x.eq(1), np.inf, where(x < 1, np.nan, result))


@in_double
def polygamma(n: Tensor, x: Tensor) -> Tensor:
    sign = 2 * op.Mod(n, 2, fmod=1) - 1
    result = where(n.eq(0), digamma(x), sign * op.Exp(lgamma(n + 1)) * zeta(n + 1, x))
    return where(_is_whole(n) & (n >= 0), result, np.nan)


@in_double
def incomplete_gamma(a: Tensor, x: Tensor, *, upper: bool) -> Tensor:
    """The regularized P(a, x), or Q = 1 - P. A series gives P below a + 1, and a continued fraction Q above."""
    a, x = _broadcast(a, x)
    a = where((a > 0) & (x >= 0), a, np.nan)  # or neither method need end
    is_low = x < a + 1
    # Each method finishes at once where it is not used
    low = where(is_low, x, 0)
    high = where(is_low, a + 1e9, x)

    def add(i: Tensor, total: Tensor, term: Tensor) -> Iteration:
        term = term * low / (a + (i + 1).astype(a.dtype))
        return any_of(term > total * 1e-17), [total + term, term], []

    series = loop(add, [1 / a, 1 / a], trips=_MOST_TERMS)[0]
    fraction = _continued_fraction(high + 1 - a, lambda n: (n * (a - n), high + 1 - a + 2 * n))
    part = op.Exp(a * op.Log(x) - x - lgamma(a)) * where(is_low, series, 1 / fraction)
    part = where(op.IsInf(x + a), 0, part)
    if upper:
        return where(is_low, 1 - part, part)
    return where(x.eq(0), 0, where(is_low, part, 1 - part))


@in_double
def betainc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The regularized Iₓ(a, b). Its continued fraction is quick below the mean; above, it is 1 - I₁₋ₓ(b, a)."""
    a, b, x = _broadcast(a, b, x)
    log_beta = lgamma(a) + lgamma(b) - lgamma(a + b)
    front = op.Exp(a * op.Log(x) + b * elementary.log1p(-x) - log_beta)
    is_valid = (a >= 0) & (b >= 0) & (a + b > 0) & (x >= 0) & (x <= 1)
    # All of the weight lies at one end
    is_step = a.eq(0) | b.eq(0)
    limit = a.eq(0).astype(a.dtype)
    is_mirrored = x > (a + 1) / (a + b + 2)
    p = where(is_mirrored, b, a)
    q = where(is_mirrored, a, b)
    z = where(is_valid, where(is_mirrored, 1 - x, x), 0)

    def terms(n: Tensor) -> tuple[Tensor, Tensor]:
        m = op.Floor(n / 2)
        factor = where(n.eq(2 * m), m * (q - m), -(p + m) * (p + q + m))
        return z * factor / ((p + n - 1) * (p + n)), ones_like(n)

    part = front / p / _continued_fraction(ones_like(z), terms)
    result = where(is_step, limit, where(is_mirrored, 1 - part, part))
    return where(is_valid, result, np.nan)


def _continued_fraction(first: Tensor, terms: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """b₀ + a₁ / (b₁ + a₂ / ...) by Lentz's method, where `terms(n)` is (aₙ, bₙ).

    A numerator of 0 settles the value, but the slope still depends on the tail. So `tail_d` starts afresh there, and
    the loop runs until that has converged.
    """

    def step(i: Tensor, value: Tensor, c: Tensor, d: Tensor, tail_d: Tensor, live: Tensor) -> Iteration:
        a, b = terms((i + 1).astype(first.dtype))
        c = _never_zero(b + a / c)
        d = 1 / _never_zero(b + a * d)
        starts_tail = a.eq(0) & (i.eq(0) | ~tail_d.eq(0))
        tail_d = where(starts_tail, 0, 1 / _never_zero(b + a * tail_d))
        value = where(live, value * c * d, value)
        live = live & (abs(c * tail_d - 1) > 5e-16)
        return any_of(live), [value, c, d, tail_d, live], []

    start = zeros_like(first)
    value, *_ = loop(step, [first, first, start, start, first.eq(first)], trips=_MOST_TERMS)
    return value.assume(first.known_shape)


def _never_zero(x: Tensor) -> Tensor:
    return where(x.eq(0), _TINY, x)


# Bessel functions


@in_double
def bessel_i(x: Tensor, *, order: int, scaled: bool) -> Tensor:
    """The modified function of the first kind, of order 0 or 1; if `scaled`, times exp(-|x|)."""
    sign, size = elementary.sign_and_size(x)
    power_series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    near = polynomial(x * x / 4, power_series) * op.Exp(-size)
    ratios = [((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, 24)]
    asymptotic_series = np.cumprod([1, *ratios]).tolist()
    far = polynomial(1 / size, asymptotic_series) / op.Sqrt(2 * math.pi * size)
    if order == 1:
        near = near * x / 2
        far = far * sign
    y = where(size < 18, near, far)
    return y if scaled else y * op.Exp(size)


def _zero_where(is_root: Tensor, y: Tensor) -> Tensor:
    """y without its rounding error at a root. Floor has no slope, so y keeps its own."""
    error = op.Floor(y * _EXACT_SCALE) / _EXACT_SCALE
    return y - where(is_root, error, 0)


def _is_whole(x: Tensor) -> Tensor:
    return op.Floor(x).eq(x)


def _broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = functools.reduce(op.Add, tensors).dims()
    return [x.expand(shape) for x in tensors]
