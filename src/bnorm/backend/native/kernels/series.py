"""The exponential and the normal distribution on vectors, to the precision of each type."""

import math

from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.vectors import Formula, Vec, fma, if_below, like, power_of_two

# ln 2 in two parts. The first has nine bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# The normal's tail beyond a is exp(-a^2 / 2) t P(t), with t = 1 / (1 + a / 4). These are P, highest
# power first, by Chebyshev interpolation up to the `farthest` a. Relative errors: 6e-7 and 4e-13.
_TAIL_SINGLE = (
    *(-0.0244064771, 0.0230048238, 0.116841877, -0.0292342571),
    *(0.13536345, 0.0763198656, 0.102565178, 0.099545436),
)
_TAIL_DOUBLE = (
    *(0.0032931287180618996, -0.03202177259580046, 0.1384830031542314, -0.34783087388463035),
    *(0.55795047027122, -0.6015500605431701, 0.46592875181090626, -0.2826645132025892),
    *(0.11993392123997504, -0.034695291659268046, 0.03426165421142452, 0.04112363014387605),
    *(0.06380874666640363, 0.08100391449065258, 0.09350423692970866, 0.09973548253818772),
    0.099735571710806,
)


def _polynomial(coefficients: tuple[float, ...]) -> Formula:
    """Horner's rule, written out: a loop over the coefficients would not be unrolled."""
    *higher, last = coefficients
    if not higher:
        return inline(lambda t: like(last, t))
    rest = _polynomial(tuple(higher))
    return inline(lambda t: fma(rest(t), t, last))


def _magic(dtype: str) -> float:
    """Adding this rounds to a whole number, and leaves it in the low bits as an exponent field."""
    return 1.5 * 2.0**52 + 1023 if dtype == "float64" else 1.5 * 2.0**23 + 127


def exp_parts(dtype: str) -> Formula:
    """exp(t) as two factors, so that a caller can multiply them in an `fma`."""
    # The series' first dropped term is under 2e-7 in float32, and 1e-14 in float64.
    bias, degree = (1023, 11) if dtype == "float64" else (127, 6)
    near_zero = _polynomial(tuple(1 / math.factorial(power) for power in range(degree, -1, -1)))
    magic = _magic(dtype)
    lowest, highest = (2 - bias) * math.log(2), (bias + 1) * math.log(2)

    @inline
    def parts(t: Vec) -> tuple[Vec, Vec]:
        # exp(t) = exp(r) 2^n, with n = round(t / ln 2). At `highest`, 2^n is infinity.
        t = if_below(t, lowest, lowest, t)
        t = if_below(highest, t, highest, t)
        biased = fma(t, 1 / math.log(2), magic)
        n = biased - magic
        return near_zero(fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, t))), power_of_two(biased)

    return parts


def normal_tail(dtype: str) -> Formula:
    """For a >= 0: exp(-a^2 / 2), and the probability beyond a. Both are 0 far out."""
    farthest, coefficients = (36, _TAIL_DOUBLE) if dtype == "float64" else (12, _TAIL_SINGLE)
    # Powers of 2 need no second part of ln 2, and no limits, as what lies far out is replaced. The
    # series' first dropped term is under 3e-6 in float32, which the tail's own size shrinks.
    magic, degree = _magic(dtype), 11 if dtype == "float64" else 5
    terms = (math.log(2) ** power / math.factorial(power) for power in range(degree, -1, -1))
    scale = -0.5 / math.log(2)
    near_zero, polynomial = _polynomial(tuple(terms)), _polynomial(coefficients)

    @inline
    def tail(a: Vec) -> tuple[Vec, Vec]:
        exponent = a * a * scale
        biased = exponent + magic
        bell = near_zero(exponent - (biased - magic)) * power_of_two(biased)
        bell = if_below(farthest, a, 0, bell)
        t = 4 / (a + 4)
        return bell, bell * (t * polynomial(t))

    return tail
