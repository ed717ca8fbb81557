"""Each elementwise rule holds whatever JAX computes, on boxes with zeros, infinities and NaN."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from jax import lax

from auditor.proof import boxes

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")
COUNT = 6000
ENDS = np.array(
    [-np.inf, -700, -30, -2.5, -1, -0.5, -1e-9, 0, 1e-9, 0.1, 0.5, 1, 1.5, 3, 40, np.inf]
)
UNARY = "neg abs sign square exp log sqrt logistic expm1 log1p tanh erf erfc atan asinh sinh"
UNARY += " lgamma sin cos floor ceil round is_finite"
BINARY = "add sub mul div max min rem pow eq ne lt le gt ge"
FOR_INTEGERS = "add sub mul div rem max min and or xor not neg abs sign square eq lt ge"
IN_TOTAL_ORDER = {"lt_to", "le_to"}


def floats(rng, dtype=np.float64):
    """Draw values, and boxes that hold them and claim as much as is true."""
    ends = np.where(
        rng.random((2, COUNT)) < 0.7, rng.choice(ENDS, (2, COUNT)), rng.normal(0, 3, (2, COUNT))
    )
    low, high = np.sort(ends.astype(dtype).astype(float), axis=0)
    inner = rng.uniform(low.clip(-50, 50), high.clip(-50, 50)).clip(low, high)
    zero = np.where((low <= 0) & (high >= 0), rng.choice([0.0, -0.0], COUNT), inner)
    values = np.choose(rng.integers(5, size=COUNT), [low, high, inner, inner, zero]).astype(dtype)
    values[rng.random(COUNT) < 0.03] = np.nan
    may = rng.random((3, COUNT)) < 0.3
    is_infinite = np.isinf(values) | ((low == high) & np.isinf(low))
    zeros = (values == 0) | may[2] | ((low == 0) & (high == 0))
    return values, boxes.between(low, high, np.isnan(values) | may[0], is_infinite | may[1], zeros)


def integers(rng, dtype):
    limits = np.iinfo(dtype)
    pool = [limits.min, limits.max, *range(max(limits.min, -9), 10), 100]
    ends = np.sort(rng.choice(np.array(pool, dtype), (3, COUNT)), axis=0)
    low, high = (np.where(rng.random(COUNT) < 0.4, ends[1], end) for end in ends[::2])
    return ends[1], boxes.filled(boxes.hull(boxes.exactly(low), boxes.exactly(high)))


def assert_holds(name, operands, function=None, **params):
    values = np.asarray((function or getattr(lax, name))(*(value for value, _ in operands)))
    with np.errstate(all="ignore"):
        box = boxes.elementwise(name, params, [box for _, box in operands], values.dtype)
        box = boxes.fitted(box, values.dtype)
    # XLA's functions are a few steps of their dtype off, and far out they underflow or overflow.
    slack = 1e-5 if values.dtype == np.float32 else 1e-13
    numbers, is_float = values.astype(float), values.dtype.kind == "f"
    may_overflow = name == "pow" or (name in ("exp", "expm1") and np.isinf(operands[0][1].size))
    with np.errstate(all="ignore"):
        room = np.where(np.isfinite(numbers), is_float * slack * (1 + np.abs(numbers)), 0)
        is_inside = (box.low - room <= numbers) & (numbers <= box.high + room)
    is_inside &= box.inf | np.isfinite(numbers) | may_overflow
    is_inside &= (
        box.zero
        | (numbers != 0)
        | (np.minimum(abs(box.low), abs(box.high)) < 1e-12)
        & (name in ("exp", "pow", "logistic", "erfc"))
    )
    holds = np.where(np.isnan(numbers), box.nan, is_inside)
    wrong = np.flatnonzero(~holds)[:3]
    assert holds.all(), [
        ([x[k] for x, _ in operands], values[k], [f[k] for f in box]) for k in wrong
    ]


def test_every_rule_is_tested():
    tested = {*f"{UNARY} {BINARY} {FOR_INTEGERS}".split(), *IN_TOTAL_ORDER}
    assert boxes.ELEMENTWISE - tested == {"integer_pow", "convert_element_type", "select_n"}


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_a_rule_for_floats_holds(name):
    rng = np.random.default_rng(0)
    for dtype in (
        (np.float64, np.float32) if name in ["add", "mul", "div", "sqrt", "lt"] else [np.float64]
    ):
        assert_holds(name, [floats(rng, dtype) for _ in range(1 + (name in BINARY.split()))])


@pytest.mark.parametrize("name", FOR_INTEGERS.split())
def test_a_rule_for_whole_numbers_holds_though_they_wrap_around(name):
    rng, count = (
        np.random.default_rng(1),
        1 if name in ["not", "neg", "abs", "sign", "square"] else 2,
    )
    function = getattr(lax, f"bitwise_{name}", None)
    for dtype in (np.int8, np.int64, *[np.uint8] * (name != "abs")):
        assert_holds(name, [integers(rng, dtype) for _ in range(count)], function)


@pytest.mark.parametrize("name", sorted(IN_TOTAL_ORDER))
def test_a_comparison_in_the_total_order_holds(name):
    def compared(x, y):
        keys = [
            np.where(np.signbit(z), ~z.view(np.int64) | -(2**63), z.view(np.int64)) for z in (x, y)
        ]
        return keys[0] < keys[1] if name == "lt_to" else keys[0] <= keys[1]

    rng = np.random.default_rng(2)
    assert_holds(name, [floats(rng), floats(rng)], compared)


def test_powers_casts_and_choices_hold():
    rng = np.random.default_rng(3)
    for power in (-3, -2, -1, 0, 3, 4):
        assert_holds(
            "integer_pow", [floats(rng)], lambda x, y=power: lax.integer_pow(x, y), y=power
        )
    for dtype in (np.int8, np.uint8, np.int64, np.float32, np.float16):
        for operand in (floats(rng), integers(rng, np.int64)):
            cast = jax.tree_util.Partial(lax.convert_element_type, new_dtype=dtype)
            assert_holds("convert_element_type", [operand], cast)
    which = rng.integers(3, size=COUNT).astype(np.int32)
    box = boxes.between(which - rng.integers(2, size=COUNT), which + rng.integers(2, size=COUNT))
    assert_holds("select_n", [(which, box), floats(rng), floats(rng), floats(rng)])


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_ends_are_rounded_outwards_of_the_real_result(name):
    x, y = np.random.default_rng(4).normal(0, 10, (2, 300))
    box = getattr(boxes, name)(boxes.exactly(x), boxes.exactly(y))
    operation = getattr(Fraction, f"__{'truediv' if name == 'div' else name}__")
    for p, q, low, high in zip(x, y, box.low, box.high, strict=True):
        assert Fraction(low) <= operation(Fraction(p), Fraction(q)) <= Fraction(high)
        assert high - low <= 3 * np.spacing(abs(high))
