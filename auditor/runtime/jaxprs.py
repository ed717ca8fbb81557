"""Reads a jaxpr into a Program. All that depends on JAX's own representation is here."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from auditor.runtime.families import Family
from auditor.runtime.program import Carry, Draw, Loop, Op, Program, Site, Stacked, Step, Var
from auditor.runtime.releases import Form

MARK_PREFIX = "dpaudit_site_"

# Primitives that only wrap a jaxpr, with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_BOOLEAN = jax.ShapeDtypeStruct((), bool)


class Mark(NamedTuple):
    """A sample site, which the jaxpr shows as a named call on (..., key, *parameters)."""

    name: str
    family: Family
    outcomes: range | None
    location: str | None
    # Of the key, the parameters and the value. Under vmap or grad the call shows others.
    shapes: tuple[tuple[int, ...], ...]


def read_program(closed: Any, marks: Mapping[str, Mark], form: Form) -> Program:
    """`closed` maps (key, *columns) to the release's arrays."""
    reader = _Reader(marks)
    key, *data = arguments = [reader.new(var.aval) for var in _open(closed).invars]
    steps: list[Step] = []
    release = reader.inline(closed, arguments, _Scope(steps, (), reader.constant(True, _BOOLEAN)))
    return Program(
        tuple(steps),
        reader.constants,
        reader.types,
        key,
        tuple(data),
        tuple(release),
        form,
        digest=hashlib.sha256(repr((digest(closed), [*marks.values()], form)).encode()).hexdigest(),
    )


def evaluate(closed: Any, *arguments: Any) -> list[Any]:
    """Unlike a Program, this keeps the derivative rules of functions such as logaddexp."""
    return list(core.jaxpr_as_fun(closed)(*arguments))


def calls_out(closed: Any) -> bool:
    """Whether a jaxpr has callbacks or state, which a batch of runs would share."""
    return any(
        "callback" in equation.primitive.name
        or equation.primitive.name == "rng_uniform"
        or (bool(equation.effects) and not _inner(equation))
        for equation in _equations(closed)
        if not equation.primitive.name.startswith("debug_")
    )


def digest(closed: Any) -> str:
    """A hash of a jaxpr's operations and constants. Its printed form leaves constants out."""
    jaxpr, numbers = _open(closed), dict[Any, int]()

    def described(item: Any) -> Any:
        if isinstance(item, core.Literal):
            return _bytes(item.val), str(item.aval)
        if isinstance(item, core.Var):
            return numbers.setdefault(item, len(numbers)), str(item.aval)
        if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            return digest(item)
        if isinstance(item, tuple | list):
            return [described(part) for part in item]
        if isinstance(item, str) and item.startswith(MARK_PREFIX):
            return MARK_PREFIX
        return None if " at 0x" in repr(item) or "Wrapped" in type(item).__name__ else repr(item)

    parts = [list(map(_bytes, _constants(closed))), described([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, sorted(equation.params.items())
        parts.append(described([name, equation.invars, params, equation.outvars]))
    return hashlib.sha256(repr([parts, described(jaxpr.outvars)]).encode()).hexdigest()


def _bytes(value: Any) -> bytes:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()


def _open(closed: Any) -> Any:
    return closed if isinstance(closed, core.Jaxpr) else closed.jaxpr


def _constants(closed: Any) -> Sequence[Any]:
    return getattr(closed, "consts", ())


def _inner(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def _equations(closed: Any) -> Iterator[Any]:
    for equation in _open(closed).eqns:
        yield equation
        for inner in _inner(equation):
            yield from _equations(inner)


class _Scope(NamedTuple):
    steps: list[Step]
    loops: tuple[int, ...]
    guard: Var


class _Reader:
    def __init__(self, marks: Mapping[str, Mark]) -> None:
        self._marks = marks
        self._names: Counter[str] = Counter()
        self.constants: dict[Var, Any] = {}
        self.types: dict[Var, Any] = {}

    def new(self, aval: Any) -> Var:
        var = len(self.types)
        self.types[var] = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
        return var

    def constant(self, value: Any, aval: Any) -> Var:
        var = self.new(aval)
        self.constants[var] = (
            value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype)
        )
        return var

    def inline(self, closed: Any, arguments: Sequence[Var], scope: _Scope) -> list[Var]:
        jaxpr = _open(closed)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, _constants(closed), strict=True):
            known[var] = self.constant(value, var.aval)

        def read(atom: Any) -> Var:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            outputs = self._equation(equation, [read(atom) for atom in equation.invars], scope)
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _mark(self, equation: Any) -> Mark | None:
        return (
            self._marks.get(equation.params["name"]) if equation.primitive.name == "jit" else None
        )

    def _equation(self, equation: Any, inputs: list[Var], scope: _Scope) -> Sequence[Var]:
        name, mark = equation.primitive.name, self._mark(equation)
        if name in _CALLS and not mark:
            return self.inline(equation.params[_CALLS[name]], inputs, scope)
        if name == "scan":
            return self._scan(equation, inputs, scope)
        if name == "cond" and any(
            self._mark(inner) for branch in _inner(equation) for inner in _equations(branch)
        ):
            return self._cond(equation, inputs, scope)

        def apply(*values: Any, **changed: Any) -> Sequence[Any]:
            result = equation.primitive.bind(*values, **equation.params | changed)
            return result if equation.primitive.multiple_results else [result]

        outputs = tuple(self.new(var.aval) for var in equation.outvars)
        op = Op(name, tuple(inputs), outputs, apply, equation.params)
        scope.steps.append(self._draw(op, mark, scope) if mark else op)
        return outputs

    def _draw(self, call: Op, mark: Mark, scope: _Scope) -> Step:
        key, *params = own = call.inputs[-1 - len(mark.family.parameters) :]
        is_key = jax.dtypes.issubdtype(self.types[key].dtype, jax.dtypes.prng_key)
        if not is_key or mark.shapes != tuple(self.types[v].shape for v in (*own, *call.outputs)):
            return call
        self._names[mark.name] += 1
        count = self._names[mark.name]
        label = mark.name if count == 1 else f"{mark.name}#{count}"
        self._names[label] += count > 1
        site = Site(label, mark.family, mark.shapes[-1], scope.loops, mark.outcomes, mark.location)
        return Draw(site, tuple(params), call.outputs[0], scope.guard, key, call)

    def _scan(self, equation: Any, inputs: list[Var], scope: _Scope) -> list[Var]:
        params, body = equation.params, _open(equation.params["jaxpr"])
        if "ft_in" in params:  # From JAX 0.11.
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        inside = [self.new(var.aval) for var in body.invars[fixed:]]
        inner = _Scope([], (*scope.loops, params["length"]), scope.guard)
        results = self.inline(params["jaxpr"], inputs[:fixed] + inside, inner)
        outputs = [self.new(var.aval) for var in equation.outvars]
        loop = Loop(
            tuple(inner.steps),
            tuple(map(Carry, inputs[fixed:], inside[:carried], results, outputs)),
            tuple(map(Stacked, inputs[fixed + carried :], inside[carried:])),
            tuple(map(Stacked, outputs[carried:], results[carried:])),
            params["length"],
            params["reverse"],
        )
        scope.steps.append(loop)
        return outputs

    def _cond(self, equation: Any, inputs: list[Var], scope: _Scope) -> list[Var]:
        """Run every branch and select, as vmap would."""
        (index, *operands), branches = inputs, equation.params["branches"]

        def add(name: str, reads: Sequence[Var], avals: Sequence[Any], apply: Any) -> list[Var]:
            outputs = [self.new(aval) for aval in avals]
            scope.steps.append(Op(name, tuple(reads), tuple(outputs), apply))
            return outputs

        # Only one branch counts, so each may treat its copy of a key as its own.
        count = len(branches)
        copies = [
            add("fork", [v], [self.types[v]] * count, lambda x: [x] * count) for v in operands
        ]
        guards = add(
            "guard",
            [index, scope.guard],
            [_BOOLEAN] * count,
            lambda taken, outer: [outer & (taken == number) for number in range(count)],
        )
        results = [
            self.inline(branch, [copy[k] for copy in copies], scope._replace(guard=guards[k]))
            for k, branch in enumerate(branches)
        ]
        return [
            add("select_n", [index, *cases], [var.aval], lambda *xs: [jax.lax.select_n(*xs)])[0]
            for var, cases in zip(equation.outvars, zip(*results, strict=True), strict=True)
        ]
