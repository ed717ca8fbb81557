"""Runs a program in interval arithmetic, on a box of its noise.

A box gives each random number a range of cells on one grid. It also gives a range of outcomes to
each test, which is a comparison, an argmax or a choice that reads noise. Fixing a test's outcome
lets later steps be exact where the noise alone would leave them open.

Values are ordered as −inf < finite numbers < +inf < NaN, so a range may end at NaN.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import expit

from auditor.program.families import Family, Finite, LocationScale, Memoryless, Shape
from auditor.program.flow import Flow, analyse, flows_of
from auditor.program.interpreter import kept_apart
from auditor.program.ir import Draw, Loop, Op, Program, Step, Var, holds_floats
from auditor.program.primitives import Trait, has, linear_positions

CELLS = 2**13
# These are the cells' edges as uniforms. Logits that grow as sinh keep the middle cells narrow.
EDGES = np.concatenate([[0.0], expit(2 * np.sinh(np.linspace(-2.9, 2.9, CELLS - 1))), [1.0]])
# Standard noise lies within this, but for a chance of about exp(−1000).
_FAR, _SLACK = 1000.0, 1e-12

_RISES = "add add_any max min clamp sign floor ceil round exp expm1 log log1p sqrt tanh logistic"
_RISES += " erf and or cumsum cummax cummin reduce_sum reduce_max reduce_min reduce_and reduce_or"
# These primitives are monotone, and fall with just the listed operands.
_FALLS_WITH = dict.fromkeys(_RISES.split(), ()) | {"sub": (1,), "neg": (0,), "not": (0,)}
_LOGIC = ("and", "or", "not", "reduce_and", "reduce_or")
_COMPARISONS, _RANKINGS = ("lt", "le", "gt", "ge", "eq", "ne"), ("argmax", "argmin")
_PLACES = ("pad", "dynamic_update_slice", "scatter", "stop_gradient")
_BY_ENTRY = dist.Uniform, dist.BernoulliProbs, dist.BernoulliLogits, dist.DiscreteUniform


class Range(NamedTuple):
    """Each entry lies between its two ends, which are in double precision."""

    low: Array
    high: Array


class _Part(NamedTuple):
    """A part is the coordinates of one site or one test, stacked over the loops around it."""

    # This is the site's label, or the variable that holds the test's outcome.
    name: str | Var
    shape: Shape
    highest: int


class _Side(NamedTuple):
    """A test tells on which side of a level a variable lies, such as the gap that it compares."""

    test: Var
    level: float
    # The variable is at least the level if the outcome is this, and otherwise at most the level.
    above_if: int

    def narrowed(self, value: Range, outcomes: Array) -> Range:
        is_known = (outcomes[..., 0] == outcomes[..., 1]) & ~jnp.isnan(value.high)
        is_above = outcomes[..., 0] == self.above_if
        return Range(
            jnp.where(is_known & is_above, jnp.maximum(value.low, self.level), value.low),
            jnp.where(is_known & ~is_above, jnp.minimum(value.high, self.level), value.high),
        )


class RangeRunner:
    """This tells whether a box of noise and outcomes can give a release between given limits.

    Guarantee: if it says no, no run in the box gives such a release, unless some standard noise is
    beyond ±1,000. An operation with no rule may give any value.
    Assumes: trusted densities, and no other randomness.
    Source: interval arithmetic (Moore 1966). Rounding to nearest is monotone, and so keeps order.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._flows = program, flows_of(program)
        self._linear = analyse(
            program,
            lambda draw, _: Flow.NONLINEAR if isinstance(draw.site.family, Finite) else Flow.LINEAR,
            through_rounding=True,
        )
        sites = [_Part(site.label, site.noise_shape, CELLS - 1) for site in program.sites]
        self._parts = [*sites, *self._tests(program.steps, ())]
        self._noise = {site.family: _noise_at_edges(site.family) for site in program.sites}
        self._sides = dict(_sides_by_var(program, program.steps))
        self.draws = sum(math.prod(part.shape) for part in sites)
        self.coordinates = sum(math.prod(part.shape) for part in self._parts)

    @property
    def whole(self) -> np.ndarray:
        """This box holds every run. Its rows are the lowest and the highest cell or outcome."""
        highest = np.concatenate([np.full(math.prod(x.shape), x.highest) for x in self._parts])
        return np.array([0 * highest, highest], np.int32)

    def is_possible(self, data: Sequence[Array], limits: Array, box: Array) -> Array:
        """Say whether each entry of the release may lie between its two `limits`."""
        program, sizes = self._program, [math.prod(part.shape) for part in self._parts]
        pieces = zip(self._parts, jnp.split(box.T, np.cumsum(sizes)[:-1]), strict=True)
        given = {part.name: piece.reshape(*part.shape, 2) for part, piece in pieces}
        known = {**program.constants, **dict(zip(program.data, data, strict=True))}
        is_consistent = self._block(program.steps, known, given)
        ends = zip(*(_ranged(known[var]) for var in program.release), strict=True)
        low, high = (jnp.concatenate([jnp.ravel(x) for x in end]) for end in ends)
        return is_consistent & (_is_at_most(low, limits[1]) & _is_at_most(limits[0], high)).all()

    def _tests(self, steps: Sequence[Step], loops: Shape) -> Iterator[_Part]:
        types = self._program.types
        for step in steps:
            if isinstance(step, Loop):
                yield from self._tests(step.body, (*loops, step.length))
            elif isinstance(step, Draw):
                if _is_choice(step.site.family) and step.site.outcomes:
                    yield _Part(step.output, step.site.stacked_shape, step.site.outcomes[-1])
            elif step.name in _RANKINGS and self._flows[step.inputs[0]] & Flow.RANDOM:
                count = types[step.inputs[0]].shape[step.params["axes"][0]]
                yield _Part(step.outputs[0], loops + types[step.outputs[0]].shape, count - 1)
            elif step.name in _COMPARISONS and any(map(self._is_noisy, step.inputs)):
                yield _Part(step.outputs[0], loops + types[step.outputs[0]].shape, 1)

    def _is_noisy(self, var: Var) -> bool:
        """Tell a noisy number from a count of earlier outcomes, which needs no coordinate."""
        is_real = self._program.is_float(var) and bool(self._flows[var] & Flow.RANDOM)
        return is_real or Flow.LINEAR in self._linear[var]

    def _block(self, steps: Sequence[Step], known: dict[Var, Any], given: Mapping[Any, Any]) -> Any:
        """Run these steps, and say whether each of their tests can have its given outcome."""
        program, is_consistent = self._program, jnp.array(True)
        for step in steps:
            if isinstance(step, Loop):
                is_consistent &= self._loop(step, known, given)
                continue
            kinds = [program.types[var] for var in step.outputs]
            if isinstance(step, Draw):
                params = [known[var] for var in step.params]
                lows, highs = map(jnp.asarray, self._noise[step.site.family])
                cells = given[step.site.label]
                noise = Range(lows[cells[..., 0]], highs[cells[..., 1]])
                values = [_drawn(step, params, noise, kinds[0])]
            else:
                operands = [known[var] for var in step.inputs]
                if not any(isinstance(x, Range) for x in operands):
                    values = list(step.apply(*operands))
                elif step.name in _RANKINGS:
                    values = [_ranked(step, operands[0], given[step.outputs[0]])]
                else:
                    dtypes = [program.types[var].dtype for var in step.inputs]
                    values = _Operation(step, operands, dtypes, kinds).ranges()
            for var, value in zip(step.outputs, values, strict=True):
                if var in given:
                    value = _ranged(value)
                    low, high = given[var][..., 0], given[var][..., 1]
                    value = Range(jnp.maximum(value.low, low), jnp.minimum(value.high, high))
                for side in self._sides.get(var, ()) if isinstance(value, Range) else ():
                    value = side.narrowed(value, given[side.test]) if side.test in given else value
                if isinstance(value, Range) and (var in given or var in self._sides):
                    is_consistent &= ~(value.low > value.high).any()
                known[var] = jax.tree.map(kept_apart, value) if var in program.unfused else value
        return is_consistent

    def _loop(self, loop: Loop, known: dict[Var, Any], given: Mapping[Any, Any]) -> Array:
        def carried(var: Var, value: Any) -> Any:
            if self._flows[var] & Flow.RANDOM:
                return _ranged(value)
            return jnp.asarray(value, self._program.types[var].dtype)

        def one_pass(state: list[Any], sliced: Any) -> Any:
            inside = known | dict(zip((c.before for c in loop.carries), state, strict=True))
            inside.update(zip((read.part for read in loop.reads), sliced[0], strict=True))
            is_consistent = self._block(loop.body, inside, dict(zip(own, sliced[1], strict=True)))
            written = [inside[write.part] for write in loop.writes]
            return [carried(c.before, inside[c.after]) for c in loop.carries], (
                written,
                is_consistent,
            )

        own = [name for name in given if name in loop.outputs or name in loop.labels]
        finals, (written, are_consistent) = jax.lax.scan(
            one_pass,
            [carried(carry.before, known[carry.initial]) for carry in loop.carries],
            ([known[read.whole] for read in loop.reads], [given[name] for name in own]),
            length=loop.length,
            reverse=loop.reverse,
        )
        known.update(zip((carry.final for carry in loop.carries), finals, strict=True))
        known.update(zip((write.whole for write in loop.writes), written, strict=True))
        return are_consistent.all()


class _Operation:
    """This applies one operation to operands of which some are ranges."""

    def __init__(self, op: Op, operands: list[Any], dtypes: list[Any], kinds: list[Any]) -> None:
        self._op, self._operands, self._dtypes, self._kinds = op, operands, dtypes, kinds

    def ranges(self) -> list[Range]:
        op, kind = self._op, self._kinds[0]
        if has(op.name, Trait.COPIES) or op.name in _PLACES:
            return self._moved()
        if (found := self._by_rule()) is not None:
            return [Range(*(jnp.broadcast_to(end, kind.shape) for end in found))]
        points = [_is_point(x) for x in self._operands]
        is_whole = not has(op.name, Trait.ELEMENTWISE)
        is_known = reduce(jnp.logical_and, [jnp.all(x) if is_whole else x for x in points])
        values = op.apply(*map(_lowest, self._operands, self._dtypes))
        pairs = zip(values, self._kinds, strict=True)
        return [_checked(_ranged(value), kind, is_known) for value, kind in pairs]

    def _by_rule(self) -> Range | None:
        op, kind, name = self._op, self._kinds[0], self._op.name
        ranges = [_ranged(x) for x in self._operands]
        first, is_real = ranges[0], jnp.issubdtype(kind.dtype, jnp.floating)
        if name in _COMPARISONS:
            return _compared(name, *ranges, is_with_itself=op.inputs[0] == op.inputs[1])
        if name == "select_n":
            cases = [((first.low <= k) & (k <= first.high), x) for k, x in enumerate(ranges[1:])]
            low = reduce(jnp.fmin, (jnp.where(may, x.low, jnp.nan) for may, x in cases))
            high = reduce(jnp.maximum, (jnp.where(may, x.high, -jnp.inf) for may, x in cases))
            return _checked(Range(low, high), kind, (first.low >= 0) & (first.high < len(cases)))
        if name == "convert_element_type" and kind.dtype == bool:
            return _compared("ne", first, _ranged(0.0))
        if name == "convert_element_type":
            ends = (end.astype(kind.dtype) if is_real else jnp.trunc(end) for end in first)
            return _checked(Range(*(end.astype(float) for end in ends)), kind)
        if name in ("abs", "square") or (name == "integer_pow" and op.params["y"] == 2):
            low, high = _hull([self._at([end]) for end in first])
            return _tame(Range(jnp.where((first.low < 0) & (first.high > 0), 0.0, low), high), kind)
        if name == "mul" or (name == "div" and is_real):
            corners = itertools.product(*map(_ends, self._operands))
            is_smooth = name == "mul" or ranges[1].low * ranges[1].high > 0
            return _tame(_hull([self._at(corner) for corner in corners]), kind, is_smooth)
        if name in _FALLS_WITH and (name in _LOGIC) == (kind.dtype == bool):
            ordered = [x[::-1] if k in _FALLS_WITH[name] else x for k, x in enumerate(ranges)]
            return _tame(Range(*map(self._at, zip(*ordered, strict=True))), kind)
        if name == "sort" and len(ranges) == 1:
            return Range(*(self._at([end]) for end in first))
        return None

    def _at(self, values: Sequence[Array]) -> Array:
        """Apply the operation. Integers stay floats, which show an overflow and do not wrap."""
        dtypes = (float if jnp.issubdtype(x, jnp.integer) else x for x in self._dtypes)
        (result,) = self._op.apply(*map(jnp.asarray, values, dtypes))
        return result.astype(float)

    def _moved(self) -> list[Range]:
        """Move both ends alike, if the places that they go to are known."""
        moved = linear_positions(self._op.name, len(self._operands)) or range(1)
        places = [x for k, x in enumerate(self._operands) if k not in moved]
        is_known = jnp.array([jnp.all(_is_point(x)) for x in places], bool).all()

        def at(end: int) -> Sequence[Array]:
            operands = enumerate(zip(self._operands, self._dtypes, strict=True))
            return self._op.apply(
                *(
                    _ranged(x)[end] if k in moved else _lowest(x, dtype)
                    for k, (x, dtype) in operands
                )
            )

        found = zip(at(0), at(1), self._kinds, strict=True)
        return [_checked(Range(low, high), kind, is_known) for low, high, kind in found]


def _sides_by_var(program: Program, steps: Sequence[Step]) -> Iterator[tuple[Var, list[_Side]]]:
    """Find the floats that a test in the same block compares with a constant, or is the sign of.

    Variables that the same operations compute from the same operands get one name.
    """
    scalars = ((var, x) for var, x in program.constants.items() if holds_floats(x) and not x.ndim)
    names: dict[Var, Any] = {var: float(x) for var, x in scalars if np.isfinite(x)}
    numbers: dict[Any, str] = {}
    sides: dict[Any, list[_Side]] = defaultdict(list)

    def named(name: str, *operands: Var) -> str:
        parts = ((repr(names.get(x, [x])), program.types[x].dtype) for x in operands)
        return numbers.setdefault((name, *parts), f"#{len(numbers)}")

    for step in steps:
        if isinstance(step, Loop):
            yield from _sides_by_var(program, step.body)
        elif isinstance(step, Op) and step.name in ("add", "sub", "mul"):
            names[step.outputs[0]] = named(step.name, *step.inputs)
        elif isinstance(step, Op) and step.name in ("lt", "le", "gt", "ge"):
            x, y = step.inputs if step.name in ("gt", "ge") else step.inputs[::-1]
            for first, second, above_if in (x, y, 1), (y, x, 0):
                sides[named("sub", first, second)].append(_Side(step.outputs[0], 0.0, above_if))
                if isinstance(level := names.get(second), float) and first in names:
                    sides[names[first]].append(_Side(step.outputs[0], level, above_if))
    for var, name in names.items():
        if isinstance(name, str) and program.is_float(var):
            shape = program.types[var].shape
            yield var, [x for x in sides[name] if program.types[x.test].shape == shape]


def _drawn(draw: Draw, params: list[Any], noise: Range, kind: Any) -> Range:
    """Bound a draw by its corners, if it is monotone in its noise and in each parameter."""
    site, family = draw.site, draw.site.family
    sample: Callable[..., Array] = partial(family.sample, shape=site.shape)
    if isinstance(family, LocationScale):
        sample = family.affine
    if not _is_monotone(family):
        return _checked(_ranged(jnp.zeros(kind.shape)), kind, False)
    is_known, corners = jnp.array(True), [[_ranged(x).low for x in params]]
    if _is_choice(family):
        is_known = jnp.all(_is_point(params[0]))
    elif any(isinstance(x, Range) for x in params):
        corners = [list(corner) for corner in itertools.product(*map(_ends, params))]
        is_known = jnp.stack([family.is_valid(corner) for corner in corners]).all()
    values = [jnp.broadcast_to(sample(x, z), site.shape) for x in corners for z in noise]
    return _tame(
        _hull([value.astype(kind.dtype).astype(float) for value in values]), kind, is_known
    )


def _is_choice(family: Family) -> bool:
    return family.distribution in (dist.CategoricalProbs, dist.CategoricalLogits)


def _is_monotone(family: Family) -> bool:
    if isinstance(family, LocationScale):  # Cauchy's tails would pass `_FAR`.
        return family.distribution not in (dist.MultivariateNormal, dist.Cauchy)
    return isinstance(family, Memoryless) or _is_choice(family) or family.distribution in _BY_ENTRY


@cache
def _noise_at_edges(family: Family) -> tuple[np.ndarray, np.ndarray]:
    """Give the least and the greatest standard noise of each cell."""
    inner, ends = EDGES[1:-1].copy(), (0.0, 1.0)
    family.prepare(inner)
    if isinstance(family, LocationScale):
        inner, ends = np.asarray(family.standard(jnp.asarray(inner))), (-_FAR, _FAR)
    elif isinstance(family, Memoryless):
        ends = 0.0, _FAR
    return np.append(ends[0], inner - _SLACK), np.append(inner + _SLACK, ends[1])


def _ranked(op: Op, values: Range, allowed: Array) -> Range:
    """Bound an argmax or an argmin by the allowed entries that could win. The first wins a tie."""
    low, high = (jnp.moveaxis(end, op.params["axes"][0], -1) for end in values)
    has_nan = jnp.isnan(high).any(-1, keepdims=True)
    low, high = (low, high) if op.name == "argmax" else (-high, -low)
    places = jnp.arange(low.shape[-1])
    earlier = jnp.roll(jax.lax.cummax(low, low.ndim - 1), 1, -1)
    can_win = has_nan | ((high >= low.max(-1, keepdims=True)) & ((high > earlier) | (places == 0)))
    can_win &= (allowed[..., :1] <= places) & (places <= allowed[..., 1:])
    return Range(
        jnp.where(can_win, places, jnp.inf).min(-1), jnp.where(can_win, places, -jnp.inf).max(-1)
    )


def _compared(name: str, x: Range, y: Range, *, is_with_itself: bool = False) -> Range:
    x, y = (y, x) if name in ("gt", "ge") else (x, y)
    x_top, y_top = (jnp.where(jnp.isnan(each.high), jnp.inf, each.high) for each in (x, y))
    if name in ("eq", "ne"):
        surely = ~jnp.isnan(x.high) if is_with_itself else (x.low == y.high) & (x.high == y.low)
        possibly = (x.low <= y_top) & (y.low <= x_top)
    else:
        is_less = jnp.less if name in ("lt", "gt") else jnp.less_equal
        surely = is_less(x.high, y.low) & ~jnp.isnan(y.high)
        possibly = is_less(x.low, y_top) & ~jnp.isnan(y.low)
    ends = (~possibly, ~surely) if name == "ne" else (surely, possibly)
    return Range(*(end.astype(float) for end in ends))


def _tame(found: Range, kind: Any, is_known: Any = True) -> Range:
    """Give up where arithmetic met a NaN, or may have made one from two infinities."""
    return _checked(found, kind, is_known & ~jnp.isnan(found.low + found.high))


def _checked(found: Range, kind: Any, is_known: Any = True) -> Range:
    """Give any value of the type where the range is not known, or does not fit the type."""
    anything = -jnp.inf, jnp.nan
    if kind.dtype == bool:
        anything, is_known = (0.0, 1.0), is_known & (found.low >= 0) & (found.high <= 1)
    elif jnp.issubdtype(kind.dtype, jnp.integer):
        limits, anything = jnp.iinfo(kind.dtype), (-jnp.inf, jnp.inf)
        is_known &= (found.low >= max(limits.min, -(2**52))) & (
            found.high <= min(limits.max, 2**52)
        )
    if is_known is True:
        return found
    return Range(*(jnp.where(is_known, x, y) for x, y in zip(found, anything, strict=True)))


def _hull(values: Sequence[Array]) -> Range:
    return Range(reduce(jnp.fmin, values), reduce(jnp.maximum, values))


def _ranged(value: Any) -> Range:
    return value if isinstance(value, Range) else Range(*[jnp.asarray(value, float)] * 2)


def _ends(value: Any) -> Sequence[Array]:
    return value if isinstance(value, Range) else [jnp.asarray(value, float)]


def _lowest(value: Any, dtype: Any) -> Any:
    return value.low.astype(dtype) if isinstance(value, Range) else value


def _is_point(value: Any) -> Any:
    return (value.low == value.high) | jnp.isnan(value.low) if isinstance(value, Range) else True


def _is_at_most(x: Array, y: Array) -> Array:
    return (x <= y) | jnp.isnan(y)
