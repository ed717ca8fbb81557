"""Does interval arithmetic on arrays, entry by entry, and keeps track of NaN and infinities.

Guarantee: if each operand lies in its box, the result lies in the result's box. Ends are rounded
outwards, so that holds for real numbers and for doubles.
Source: Moore, Kearfott and Cloud (2009).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

INF = np.inf
# Library functions are not correctly rounded, and may be off by this share.
_LIBRARY_ERROR = 2.0**-48
_TINY = 1e-300
_LGAMMA_LEAST_AT, _LGAMMA_LEAST = (1.4616, 1.4617), -0.1215


class Box(NamedTuple):
    """Each entry lies from `low` to `high`, unless it is NaN. The five arrays have one shape."""

    low: np.ndarray
    high: np.ndarray
    # These say what an entry may be. Without `inf`, an infinite end means finite but unbounded.
    nan: np.ndarray
    inf: np.ndarray
    zero: np.ndarray

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "Box":
        """Apply a function that only moves or copies entries."""
        return Box(*map(move, self))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def size(self) -> np.ndarray:
        """Bound each entry's absolute value, unless it is NaN."""
        return np.maximum(-self.low, self.high)

    @property
    def is_finite(self) -> np.ndarray:
        return ~(self.nan | self.inf)

    @property
    def is_point(self) -> np.ndarray:
        return (self.low == self.high) & ~self.nan

    @property
    def is_zero(self) -> np.ndarray:
        return (self.size == 0) & ~self.nan

    @property
    def may_be_plus_inf(self) -> np.ndarray:
        return self.inf & (self.high == INF)

    @property
    def may_be_minus_inf(self) -> np.ndarray:
        return self.inf & (self.low == -INF)

    def is_within(self, other: "Box") -> bool:
        return all(np.array_equal(*pair) for pair in zip(hull(self, other), other, strict=True))


def between(low: Any, high: Any, nan: Any = False, inf: Any = False, zero: Any = True) -> Box:
    """Make a box. An end that is NaN, as ∞ − ∞ is, counts as infinite."""
    low, high = np.fmax(low, -INF, dtype=float), np.fmin(high, INF, dtype=float)
    inf = inf & ((low == -INF) | (high == INF))
    fields = low, high, np.asarray(nan), inf, zero & (low <= 0) & (high >= 0)
    return Box(*np.broadcast_arrays(*fields))


def exactly(values: Any) -> Box:
    given = np.asarray(values)
    numbers = given.astype(float)
    is_nan = np.isnan(numbers)
    numbers = np.where(is_nan, 0.0, numbers)
    is_exact = (np.abs(numbers) < 2.0**53) | (given.dtype.kind not in "iu")
    return between(_down(numbers, is_exact), _up(numbers, is_exact), is_nan, True)


def anything(dtype: Any, shape: tuple[int, ...]) -> Box:
    """Give the box that holds every value of a dtype."""
    if jnp.issubdtype(dtype, jnp.bool):
        return between(np.zeros(shape), 1)
    if jnp.issubdtype(dtype, jnp.integer):
        return between(np.full(shape, float(jnp.iinfo(dtype).min)), float(jnp.iinfo(dtype).max))
    return between(np.full(shape, -INF), INF, True, True)


def overflows(x: Box, dtype: Any) -> np.ndarray:
    """Tell where whole numbers may leave their dtype's range, and so wrap around."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return np.zeros(x.shape, bool)
    limits = jnp.iinfo(dtype)
    return x.nan | (x.low < float(limits.min)) | (x.high >= float(limits.max) + 1)


def fitted(x: Box, dtype: Any) -> Box:
    """Widen a box of real numbers, so that it also holds what a dtype makes of them."""
    if not jnp.issubdtype(dtype, jnp.floating):
        wraps = overflows(x, dtype)
        return where(wraps, anything(dtype, x.shape), x) if wraps.any() else x
    if dtype == np.float64:
        return x
    low, high = (end.astype(dtype).astype(float) for end in x[:2])
    is_too_large = (np.isinf(low) != np.isinf(x.low)) | (np.isinf(high) != np.isinf(x.high))
    least = float(jnp.finfo(dtype).tiny)
    is_too_small = (x.low < least) & (x.high > -least)
    # In single precision, a range that is open at 0 is taken for one of real numbers.
    is_too_small &= (_least_size(x) > 0) | (np.dtype(dtype).itemsize < 4)
    low, high = np.where(is_too_small, np.minimum(low, 0), low), np.maximum(high, x.high)
    high = np.where(is_too_small, np.maximum(high, 0), high)
    return between(np.minimum(low, x.low), high, x.nan, x.inf | is_too_large, x.zero | is_too_small)


def where(condition: np.ndarray, x: Box, y: Box) -> Box:
    return Box(*(np.where(condition, *pair) for pair in zip(x, y, strict=True)))


def hull(x: Box, y: Box) -> Box:
    low, high = np.minimum(x.low, y.low), np.maximum(x.high, y.high)
    return Box(low, high, x.nan | y.nan, x.inf | y.inf, x.zero | y.zero)


def filled(x: Box) -> Box:
    """Take in all the numbers between those of a box, which may have left out 0."""
    return x._replace(zero=x.zero | ((x.low < 0) & (x.high > 0)))


def hull_over(x: Box, axes: Any, keepdims: bool = False) -> Box:
    low = x.low.min(axes, keepdims=keepdims, initial=INF)
    high = x.high.max(axes, keepdims=keepdims, initial=-INF)
    flags = (np.asarray(flag.any(axes, keepdims=keepdims)) for flag in x[2:])
    return Box(np.where(low > high, 0.0, low), np.where(low > high, 0.0, high), *flags)


def meet(x: Box, y: Box) -> Box:
    """Intersect two boxes. Where they share no number, any box will do, and this gives a point."""
    low, high = np.maximum(x.low, y.low), np.minimum(x.high, y.high)
    inf = (x.may_be_plus_inf & y.may_be_plus_inf) | (x.may_be_minus_inf & y.may_be_minus_inf)
    point = np.nan_to_num(high)
    low, high = np.where(low > high, point, low), np.where(low > high, point, high)
    return between(low, high, x.nan & y.nan, inf, x.zero & y.zero)


def _down(value: np.ndarray, is_exact: Any) -> np.ndarray:
    return np.where(is_exact, value, np.nextafter(value, -INF))


def _up(value: np.ndarray, is_exact: Any) -> np.ndarray:
    return np.where(is_exact, value, np.nextafter(value, INF))


def _is_short(x: np.ndarray) -> np.ndarray:
    """Tell which doubles have so few digits that the product of two of them is exact."""
    return x.astype(np.float32) == x


def _is_exact_sum(x: np.ndarray, y: np.ndarray, total: np.ndarray) -> np.ndarray:
    return ((total - x == y) & (total - y == x)) | np.isinf(x) | np.isinf(y)


def _overflowed(low: np.ndarray, high: np.ndarray, *operands: Box) -> np.ndarray:
    """Tell where bounded operands may give a result that is too large for a double."""
    are_bounded = reduce(np.logical_and, (x.size < INF for x in operands))
    return are_bounded & ((low == -INF) | (high == INF))


def neg(x: Box) -> Box:
    return x._replace(low=-x.high, high=-x.low)


def add(x: Box, y: Box) -> Box:
    low, high = x.low + y.low, x.high + y.high
    low = _down(low, _is_exact_sum(x.low, y.low, low))
    high = _up(high, _is_exact_sum(x.high, y.high, high))
    cancels = (x.may_be_plus_inf & y.may_be_minus_inf) | (x.may_be_minus_inf & y.may_be_plus_inf)
    have_one_sign = ((x.low >= 0) & (y.low >= 0)) | ((x.high <= 0) & (y.high <= 0))
    inf = x.inf | y.inf | _overflowed(low, high, x, y)
    return between(low, high, x.nan | y.nan | cancels, inf, ~have_one_sign | (x.zero & y.zero))


def sub(x: Box, y: Box) -> Box:
    return add(x, neg(y))


def _over_corners(x: Box, y: Box, corner: Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
    """Bound a product or a quotient by its values at the corners, and keep their signs."""
    lows, highs = [], []
    for first, second in ((p, q) for p in x[:2] for q in y[:2]):
        value, is_exact = corner(first, second)
        is_negative = np.signbit(value)
        lows.append(_down(value, is_exact | ((value == 0) & ~is_negative)))
        highs.append(_up(value, is_exact | ((value == 0) & is_negative)))
    return reduce(np.fmin, lows), reduce(np.fmax, highs)


def _product(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_zero = (x == 0) | (y == 0)
    is_exact = is_zero | (_is_short(x) & _is_short(y)) | (np.abs(x) == 1) | (np.abs(y) == 1)
    return np.where(is_zero, 0.0, x * y), is_exact


def _quotient(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    is_zero, value = (x == 0) | np.isinf(y), x / y
    is_exact = is_zero | (_is_short(value) & _is_short(y) & (value * y == x)) | (np.abs(y) == 1)
    return np.where(is_zero, 0.0, value), is_exact


def mul(x: Box, y: Box) -> Box:
    low, high = _over_corners(x, y, _product)
    nan = x.nan | y.nan | (x.inf & y.zero) | (x.zero & y.inf)
    underflows = (_least_size(x) > 0) & (_least_size(y) > 0)
    inf = x.inf | y.inf | _overflowed(low, high, x, y)
    return between(low, high, nan, inf, x.zero | y.zero | underflows)


def div(x: Box, y: Box, is_unsigned: bool = False) -> Box:
    """Divide. A divisor of 0 may have either sign, unless it `is_unsigned`."""
    # An end at 0 is approached from inside the box.
    ends = y._replace(low=y.low + 0.0, high=np.where((y.high == 0) & (y.low < 0), -0.0, y.high))
    low, high = _over_corners(
        x, ends._replace(high=ends.high + 0.0) if is_unsigned else ends, _quotient
    )
    has_both_signs = ((y.low < 0) & (y.high > 0)) | (y.zero & (not is_unsigned))
    has_both_signs = has_both_signs & (x.size > 0)
    low, high = np.where(has_both_signs, -INF, low), np.where(has_both_signs, INF, high)
    nan = x.nan | y.nan | (x.zero & y.zero) | (x.inf & y.inf)
    overflowed = _overflowed(low, high, x) & (_least_size(y) > 0)
    underflows = (_least_size(x) > 0) & (y.size < INF)
    return between(low, high, nan, x.inf | y.zero | overflowed, x.zero | y.inf | underflows)


def _least_size(x: Box) -> np.ndarray:
    return np.maximum(np.maximum(x.low, -x.high), 0.0)


def absolute(x: Box) -> Box:
    return x._replace(low=_least_size(x), high=x.size)


def maximum(x: Box, y: Box) -> Box:
    low, high = np.maximum(x.low, y.low), np.maximum(x.high, y.high)
    inf = x.may_be_plus_inf | y.may_be_plus_inf | (x.may_be_minus_inf & y.may_be_minus_inf)
    zero = (x.zero & ((y.low < 0) | y.zero)) | (y.zero & (x.low < 0))
    return between(low, high, x.nan | y.nan, inf, zero)


def minimum(x: Box, y: Box) -> Box:
    return neg(maximum(neg(x), neg(y)))


def _widened(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Allow for a library's error. This keeps 0, and the sign of any other end."""
    less, more = 1 - _LIBRARY_ERROR, 1 + _LIBRARY_ERROR
    return low * np.where(low > 0, less, more), high * np.where(high > 0, more, less)


@dataclass(frozen=True)
class _Rising:
    """This function rises from `least` to `most` over its domain, which starts at `start`."""

    function: Callable[..., Any]
    least: float = -INF
    most: float = INF
    start: float = -INF
    # It is 0 here, and nowhere else.
    root: float = 0.0

    def __call__(self, x: Box) -> Box:
        ends = (self.function(np.maximum(end, self.start)) for end in x[:2])
        low, high = (np.clip(end, self.least, self.most) for end in _widened(*ends))
        low = np.minimum(low, np.where(x.low < INF, np.finfo(float).max, INF))

        def reaches(point: float) -> np.ndarray:
            if point in (0, -INF):
                return x.zero if point == 0 else x.may_be_minus_inf
            return (x.low <= point) & (point <= x.high)

        has_pole = reaches(self.start) & (self.least == -INF)
        is_too_large = (high == INF) & (x.may_be_plus_inf | (x.high < INF))
        underflows = (low == 0) & np.isfinite(x.low) & (x.low > self.root)
        high = np.where((high == 0) & (x.high > self.root), _TINY, high)
        nan = x.nan | (x.low < self.start)
        return between(low, high, nan, has_pole | is_too_large, reaches(self.root) | underflows)


exp = _Rising(np.exp, 0.0, root=-INF)
log = _Rising(np.log, start=0.0, root=1.0)
sqrt = _Rising(np.sqrt, 0.0, start=0.0)
logistic = _Rising(special.expit, 0.0, 1.0, root=-INF)
ONE = exactly(1.0)


def integer_power(x: Box, power: int) -> Box:
    if power <= 0:
        return div(ONE, integer_power(x, -power)) if power else between(np.ones(x.shape), 1)
    if power == 1:
        return x
    half = absolute(integer_power(x, power // 2))
    return mul(x, mul(half, half)) if power % 2 else mul(half, half)


def power(x: Box, y: Box) -> Box:
    if y.is_point.all() and y.low.size and np.ptp(y.low) == 0:
        exponent = float(y.low.flat[0])
        if exponent % 1 == 0 and abs(exponent) <= 64:
            return add(integer_power(x, int(exponent)), between(np.zeros(y.shape), 0))
    result = exp(mul(y, log(x)))
    return where(x.low < 0, anything(float, result.shape), result)


def _lgamma(x: Box) -> Box:
    at_ends = special.gammaln(x.low), special.gammaln(x.high)
    turns = (x.low <= _LGAMMA_LEAST_AT[1]) & (x.high >= _LGAMMA_LEAST_AT[0])
    low, high = _widened(np.where(turns, _LGAMMA_LEAST, np.minimum(*at_ends)), np.maximum(*at_ends))
    result = between(low - 1e-14, high + 1e-14, x.nan, x.inf | _overflowed(low, high, x))
    return where((x.low < 0) | x.zero, anything(float, x.shape), result)


def _wave(function: Callable[..., Any], x: Box) -> Box:
    """Bound a sine or a cosine, whose slope is at most 1."""
    middle, reach = function(x.low / 2 + x.high / 2), (x.high - x.low) / 2 + 1e-14 * (1 + x.size)
    return between(np.fmax(middle - reach, -1), np.fmin(middle + reach, 1), x.nan | x.inf)


def _stepped(lower: Callable[..., Any], upper: Callable[..., Any], x: Box) -> Box:
    return between(lower(x.low), upper(x.high), x.nan, x.inf)


def _rounded(x: Box) -> Box:
    """Round to the nearest whole number, with ties going either way."""

    def nearest(value: np.ndarray, ties: Callable[..., Any]) -> np.ndarray:
        return np.where(np.abs(value - np.trunc(value)) == 0.5, ties(value), np.rint(value))

    return _stepped(partial(nearest, ties=np.floor), partial(nearest, ties=np.ceil), x)


def truncated(x: Box) -> Box:
    return _stepped(np.trunc, np.trunc, x)


def _sign(x: Box) -> Box:
    low = np.where((x.low == 0) & ~x.zero, 1, np.sign(x.low))
    high = np.where((x.high == 0) & ~x.zero, -1, np.sign(x.high))
    return between(np.minimum(low, high), np.maximum(low, high), x.nan, zero=x.zero)


def _remainder(x: Box, y: Box) -> Box:
    """Bound the remainder, which has the dividend's sign. For whole numbers, x rem 0 is x."""
    reach = np.where(y.zero, x.size, np.minimum(x.size, y.size))
    low, high = np.where(x.low < 0, -reach, 0), np.where(x.high > 0, reach, 0)
    ends = np.fmod(x.low, y.low), np.fmod(x.high, y.low)
    is_one_turn = y.is_point & (x.high - x.low < y.size / 2) & (ends[0] <= ends[1])
    is_one_turn &= (x.low >= 0) | (x.high <= 0)
    result = between(np.where(is_one_turn, ends[0], low), np.where(is_one_turn, ends[1], high))
    result = where(x.size < _least_size(y), x, result)
    return between(*result[:2], x.nan | y.nan | x.inf | y.zero)


def truth(surely: np.ndarray, possibly: np.ndarray) -> Box:
    return between(surely & possibly, possibly)


def _may_equal(x: Box, y: Box) -> np.ndarray:
    low, high = np.maximum(x.low, y.low), np.minimum(x.high, y.high)
    is_attained = np.where(low == 0, x.zero & y.zero, np.isfinite(low) | (x.inf & y.inf))
    return (low < high) | ((low == high) & is_attained)


def equal(x: Box, y: Box) -> Box:
    return truth(x.is_point & y.is_point, _may_equal(x, y))


def less(x: Box, y: Box) -> Box:
    return truth(~(x.nan | y.nan) & (x.high <= y.low) & ~_may_equal(x, y), x.low < y.high)


def at_most(x: Box, y: Box) -> Box:
    return truth(~(x.nan | y.nan) & (x.high <= y.low), (x.low < y.high) | _may_equal(x, y))


def _precedes(x: Box, y: Box) -> Box:
    """Bound a comparison in the total order of floats, which ranks NaN, and −0 before 0."""
    may_be_nan = x.nan | y.nan
    return truth(~may_be_nan & (x.high < y.low), may_be_nan | (x.low <= y.high))


def negation(x: Box) -> Box:
    return between(1 - x.high, 1 - x.low)


def _bitwise(function: Callable[..., Any], x: Box, y: Box) -> Box:
    """Bound `and`, `or` or `xor`. Booleans count as the whole numbers 0 and 1."""
    is_known = x.is_point & y.is_point & (x.size < 2**53) & (y.size < 2**53)
    value = function(*(np.where(is_known, end, 0).astype(np.int64) for end in (x.low, y.low)))
    low, high = 0.0, np.ldexp(1.0, np.frexp(np.maximum(x.high, y.high))[1]) - 1
    if function is np.bitwise_and:
        high = np.minimum(x.high, y.high)
    elif function is np.bitwise_or:
        low = np.maximum(x.low, y.low)
    result = between(np.where(is_known, value, low), np.where(is_known, value, high))
    return where(is_known | ((x.low >= 0) & (y.low >= 0)), result, between(-INF, INF))


def select(which: Box, *cases: Box) -> Box:
    """Take the hull of the cases that may be chosen. JAX moves an index back into their range."""
    first, last = (np.clip(end, 0, len(cases) - 1) for end in which[:2])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = where(first >= number, case, where(last >= number, hull(result, case), result))
    return result


def total(x: Box, axes: tuple[int, ...]) -> Box:
    """Sum along axes."""
    terms = math.prod(x.shape[axis] for axis in axes)
    ends = []
    for end, sign in ((x.low, -1), (x.high, 1)):
        sizes = np.abs(end).sum(axes)
        is_exact = ((end % 1 == 0).all(axes) & (sizes < 2.0**53)) | ((end != 0).sum(axes) <= 1)
        ends.append(end.sum(axes) + np.where(is_exact, 0, sign * sizes * terms * 2.0**-52))
    cancels = x.may_be_plus_inf.any(axes) & x.may_be_minus_inf.any(axes)
    have_one_sign = (x.low >= 0).all(axes) | (x.high <= 0).all(axes)
    inf = x.inf.any(axes) | _overflowed(ends[0], ends[1], hull_over(x, axes))
    return between(
        ends[0], ends[1], x.nan.any(axes) | cancels, inf, ~have_one_sign | x.zero.all(axes)
    )


def largest(x: Box, axes: tuple[int, ...]) -> Box:
    low, high = (end.max(axes, initial=-INF) for end in x[:2])
    inf = x.may_be_plus_inf.any(axes) | x.may_be_minus_inf.all(axes)
    return between(low, high, x.nan.any(axes), inf, x.zero.any(axes))


_FOR_NUMBERS: dict[str, Callable[..., Box]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "neg": neg,
    "abs": absolute,
    "max": maximum,
    "min": minimum,
    "sign": _sign,
    "rem": _remainder,
    "square": partial(integer_power, power=2),
    "select_n": select,
    "eq": equal,
    "ne": lambda x, y: negation(equal(x, y)),
    "lt": less,
    "le": at_most,
    "lt_to": _precedes,
    "le_to": _precedes,
    "gt": lambda x, y: less(y, x),
    "ge": lambda x, y: at_most(y, x),
    "is_finite": lambda x: truth(x.is_finite, (x.low < INF) & (x.high > -INF)),
    "and": partial(_bitwise, np.bitwise_and),
    "or": partial(_bitwise, np.bitwise_or),
    "xor": partial(_bitwise, np.bitwise_xor),
    "pow": power,
    "exp": exp,
    "log": log,
    "sqrt": sqrt,
    "logistic": logistic,
    "expm1": _Rising(np.expm1, -1.0),
    "log1p": _Rising(np.log1p, start=-1.0),
    "tanh": _Rising(np.tanh, -1.0, 1.0),
    "erf": _Rising(special.erf, -1.0, 1.0),
    "erfc": lambda x: _Rising(lambda y: special.erfc(-y), 0.0, 2.0, root=-INF)(neg(x)),
    "atan": _Rising(np.arctan, -1.5707963267948968, 1.5707963267948968),
    "asinh": _Rising(np.arcsinh),
    "sinh": _Rising(np.sinh),
    "lgamma": _lgamma,
    "sin": partial(_wave, np.sin),
    "cos": partial(_wave, np.cos),
    "floor": partial(_stepped, np.floor, np.floor),
    "ceil": partial(_stepped, np.ceil, np.ceil),
    "round": _rounded,
}
ELEMENTWISE = frozenset({*_FOR_NUMBERS, "div", "not", "integer_pow", "convert_element_type"})


def elementwise(name: str, params: Mapping[str, Any], operands: Sequence[Box], dtype: Any) -> Box:
    """Bound one of the `ELEMENTWISE` primitives, before its result is `fitted` to its dtype."""
    x, is_float = operands[0], jnp.issubdtype(dtype, jnp.floating)
    match name:
        case "div" if is_float:
            return div(x, operands[1], params.get("is_unsigned", False))
        case "div":
            quotient = truncated(div(x, operands[1]))
            return quotient._replace(nan=quotient.nan | operands[1].zero)
        case "not":
            return negation(x) if dtype == np.bool_ else sub(neg(x), ONE)
        case "integer_pow":
            return integer_power(x, params["y"])
        case "convert_element_type":
            return x if is_float else truncated(x)
    return _FOR_NUMBERS[name](*operands)
