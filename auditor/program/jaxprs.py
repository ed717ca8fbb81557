"""Reads a jaxpr into a Program. All that depends on JAX's own representation is here."""

import hashlib
import itertools
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from auditor.core.releases import Structure
from auditor.errors import is_user_file, user_location
from auditor.program.direct_draws import with_trusted_sites
from auditor.program.families import Family
from auditor.program.flow import Flow, analyse
from auditor.program.interpreter import results_of
from auditor.program.ir import Carry, Draw, Loop, Op, Origin, Program, Site, Stacked, Step, Var
from auditor.program.samplers import SAMPLERS

MARK_PREFIX = "dpaudit_site_"

# These primitives only wrap a jaxpr, which the named parameter holds.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# XLA rewrites these together with the operation that takes their result.
_FUSIBLE = {"add", "sub", "mul", "div", "exp", "log", "sqrt", "pow", "integer_pow", "square"}
_BOOLEAN = jax.ShapeDtypeStruct((), bool)


class Mark(NamedTuple):
    """A mark describes a site, which the jaxpr shows as a named call on (..., key, *params)."""

    name: str
    family: Family
    outcomes: range | None
    location: str | None
    # These are of the key, the parameters and the value. Under vmap or grad the call shows others.
    shapes: tuple[tuple[int, ...], ...]


def read_program(closed: Any, marks: Mapping[str, Mark], structure: Structure) -> Program:
    """Read a closed jaxpr that maps (key, *columns) to the release's arrays."""
    return _Reader(marks).read(closed, structure)


def read_model(
    closed: Any, marks: Mapping[str, Mark], structure: Structure, own_file: str
) -> Program:
    """Read a mechanism's jaxpr, whose sites are its marks and its calls of `jax.random`.

    Only those on fresh keys remain draws.
    """
    reader = _Reader(marks, own_file)
    program = with_trusted_sites(reader.read(closed, structure))
    return replace(program, unfused=program.unfused | _unfused(program, reader.eager_results))


def _unfused(program: Program, eager_results: set[Var]) -> frozenset[Var]:
    """Find the floats whose last bit can matter. Behind continuous noise, it almost never does."""
    flows = analyse(
        program, lambda draw, _: Flow.DATA if draw.site.family.is_discrete else Flow.NONLINEAR
    )
    computed = (step for step in program.steps if isinstance(step, Op) and step.name in _FUSIBLE)
    return frozenset(
        var
        for op in computed
        for var in eager_results.intersection(op.outputs)
        if flows[var] == Flow.DATA and program.is_float(var)
    )


def described(op: Op, own_file: str) -> str:
    """Describe an operation as its user would know it, as in "`clip` at mean.py:9"."""
    where = location_of(op.origin, own_file)
    return f"`{(op.origin or op).name.lstrip('_')}`" + (f" at {where}" if where else "")


def location_of(origin: Origin | None, own_file: str) -> str | None:
    """Give the user's file and line that an operation comes from, if JAX has recorded one."""
    stack = origin and origin.traceback
    frames = [(each.file_name, each.line_num, "", "") for each in stack.frames] if stack else []
    return user_location(traceback.StackSummary.from_list(frames[::-1]), own_file)


def through_bodies(
    op: Op, run: Callable[[Program, Sequence[Any]], list[Any]]
) -> Callable[..., Sequence[Any]] | None:
    """Make an `apply` for a `cond` or a `while` that runs each body by `run(body, arguments)`."""

    def runner(closed: Any) -> Callable[..., list[Any]]:
        body = replace(
            read_program(_with_unused_key(closed), {}, Structure("")), unfused=frozenset()
        )
        return lambda *given: run(body, given)

    def switch(index: Any, *operands: Any) -> Sequence[Any]:
        return jax.lax.switch(index, list(map(runner, op.params["branches"])), *operands)

    def loop(*operands: Any) -> Sequence[Any]:
        tested, body = op.params["cond_nconsts"], runner(op.params["body_jaxpr"])
        fixed = tested + op.params["body_nconsts"]
        return jax.lax.while_loop(
            lambda state: evaluate(op.params["cond_jaxpr"], *operands[:tested], *state)[0],
            lambda state: body(*operands[tested:fixed], *state),
            list(operands[fixed:]),
        )

    return {"cond": switch, "while": loop}.get(op.name)


def read_body(closed: Any, own_file: str) -> Program:
    """Read the body of a `while`, whose arguments are the program's data and may include keys."""
    return read_model(_with_unused_key(closed), {}, Structure(""), own_file)


def _with_unused_key(closed: Any) -> Any:
    """Give a body the first argument that the reader takes for a program's key."""
    return jax.make_jaxpr(lambda _, *given: evaluate(closed, *given))(0, *closed.in_avals)


def evaluate(closed: Any, *arguments: Any) -> list[Any]:
    """Run a jaxpr. Unlike a Program, it keeps the derivative rules of functions like logaddexp."""
    return list(core.jaxpr_as_fun(closed)(*arguments))


def calls_out(closed: Any) -> Origin | None:
    """Find a jaxpr's first callback or use of state, which a batch of runs would share."""
    for equation in _equations(closed):
        name, has_effect = equation.primitive.name, equation.effects and not _inner(equation)
        is_outside = "callback" in name or name == "rng_uniform" or has_effect
        if is_outside and not name.startswith("debug_"):
            return Origin(name, equation.source_info.traceback)
    return None


def digest_of_program(program: Program) -> str:
    """Hash a program's steps as `digest` does, ignoring the inputs that it does not read."""
    inputs = [var for var in (program.key, *program.data) if program.reads(var)]
    places = [k for k, var in enumerate((program.key, *program.data)) if var in inputs]

    def results(*values: Any) -> list[Any]:
        known: Any = dict(zip(inputs, values, strict=True))
        return results_of(program, [known.get(v) for v in program.data], known.get(program.key))

    return f"{places} {digest(jax.make_jaxpr(results)(*map(program.types.get, inputs)))}"


def digest(closed: Any) -> str:
    """Hash a jaxpr's operations and its constants, which its printed form leaves out."""
    jaxpr, numbers = _open(closed), dict[Any, int]()

    def hashable(item: Any) -> Any:
        if isinstance(item, core.Literal):
            return _bytes(item.val), str(item.aval)
        if isinstance(item, core.Var):
            return numbers.setdefault(item, len(numbers)), str(item.aval)
        if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
            return digest(item)
        if isinstance(item, tuple | list):
            return [hashable(part) for part in item]
        if isinstance(item, str) and item.startswith(MARK_PREFIX):
            return MARK_PREFIX
        return None if " at 0x" in repr(item) or "Wrapped" in type(item).__name__ else repr(item)

    parts = [list(map(_bytes, _constants(closed))), hashable([*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, sorted(equation.params.items())
        parts.append(hashable([name, equation.invars, params, equation.outvars]))
    return hashlib.sha256(repr([parts, hashable(jaxpr.outvars)]).encode()).hexdigest()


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


class _Match(NamedTuple):
    """This says which function of `jax.random` a call is."""

    name: str
    # For each array after the key, this tells whether vmap gave it the axes of the keys.
    are_batched: tuple[bool, ...]


@lru_cache(maxsize=256)
def _sampler_with_body(called: Any, name: str) -> _Match | None:
    """Compare a call's body with that of the named sampler, traced for the same types.

    The name is private to JAX, and a user's function may share it, so it is only a hint.
    """
    if name not in SAMPLERS or len(called.out_avals) != 1 or not called.in_avals:
        return None
    (key, *arrays), (result,) = called.in_avals, called.out_avals
    if not _is_key(key) or result.shape[: key.ndim] != key.shape:
        return None
    for kind in (result, *arrays):
        is_coarse = jnp.issubdtype(kind.dtype, jnp.floating) and kind.dtype.itemsize < 4
        if is_coarse or jnp.issubdtype(kind.dtype, jnp.complexfloating):
            return None

    def draw(mode: Callable[..., Any], own_key: Any, *given: Any) -> Any:
        return mode(own_key, result.shape[key.ndim :], result.dtype, *given)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in (key, *arrays)]
    choices = [(False, True) if key.ndim else (False,)] * len(arrays)
    for mode, *are_batched in itertools.product(SAMPLERS[name].modes, *choices):
        reference: Callable[..., Any] = partial(draw, mode)
        for _ in key.shape:
            reference = jax.vmap(reference, (0, *(0 if each else None for each in are_batched)))
        try:
            traced = jax.make_jaxpr(reference)(*types).jaxpr
        except (TypeError, ValueError):  # The sampler does not take arrays of these types.
            continue
        call, *others = traced.eqns
        is_one_call = not others and call.invars == traced.invars and "jaxpr" in call.params
        if is_one_call and digest(call.params["jaxpr"]) == digest(called):
            return _Match(name, tuple(are_batched))
    return None


def _is_key(kind: Any) -> bool:
    return bool(jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key))


class _Scope(NamedTuple):
    steps: list[Step]
    loops: tuple[int, ...]
    guard: Var
    # A plain call runs these equations one by one. Those inside a call or a loop are compiled.
    is_eager: bool = False
    # This is the library call that they are part of, if any.
    origin: Origin | None = None


class _Reader:
    """This turns a jaxpr's equations into steps, and inlines its calls.

    Given the file of a mechanism, it also reads calls of `jax.random` as draws.
    """

    def __init__(self, marks: Mapping[str, Mark], own_file: str | None = None) -> None:
        self._marks, self._own_file = marks, own_file
        self._names: Counter[str] = Counter()
        self.constants: dict[Var, Any] = {}
        self.types: dict[Var, Any] = {}
        self.eager_results: set[Var] = set()
        # The compiler sees these as constants in a plain call too.
        self._folded: set[Var] = set()

    def read(self, closed: Any, structure: Structure) -> Program:
        key, *data = arguments = [self.new(var.aval) for var in _open(closed).invars]
        steps: list[Step] = []
        scope = _Scope(steps, (), self.constant(True, _BOOLEAN), is_eager=True)
        release = tuple(self.inline(closed, arguments, scope))
        program = Program(
            tuple(steps), self.constants, self.types, key, tuple(data), release, structure, ""
        )
        places = [site.location for site in program.sites if site.is_direct]
        identity = repr((digest(closed), [*self._marks.values(), *places], structure))
        return replace(
            program,
            digest=hashlib.sha256(identity.encode()).hexdigest(),
            unfused=_unfused(program, self.eager_results),
        )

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
            if not isinstance(atom, core.Literal):
                return known[atom]
            var = self.constant(atom.val, atom.aval)
            if not scope.is_eager:
                self._folded.add(var)
            return var

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            outputs = self._equation(equation, inputs, scope)
            if scope.is_eager:
                self.eager_results.update(outputs)
            elif self._folded.issuperset(inputs):
                self._folded.update(outputs)
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _mark(self, equation: Any) -> Mark | None:
        return (
            self._marks.get(equation.params["name"]) if equation.primitive.name == "jit" else None
        )

    def _match(self, equation: Any) -> _Match | None:
        if self._own_file is None or equation.primitive.name != "jit":
            return None
        return _sampler_with_body(equation.params["jaxpr"], equation.params["name"].lstrip("_"))

    def _equation(self, equation: Any, inputs: list[Var], scope: _Scope) -> Sequence[Var]:
        name, mark = equation.primitive.name, self._mark(equation)
        origin = scope.origin or Origin(
            equation.params.get("name", name), equation.source_info.traceback
        )
        if match := self._match(equation):
            return self._direct_draw(equation, inputs, match, scope, origin)
        if name in _CALLS and not mark:
            called = equation.params[_CALLS[name]]
            # JAX traces a library function once, so its equations hold their first caller's line.
            is_own = not scope.origin and is_user_file(
                _open(called).debug_info.func_filename or "<"
            )
            is_eager = scope.is_eager and name != "jit"
            inner = scope._replace(is_eager=is_eager, origin=None if is_own else origin)
            return self.inline(called, inputs, inner)
        if name == "scan":
            return self._scan(equation, inputs, scope)
        if name == "cond" and any(
            self._mark(inner) or self._match(inner)
            for branch in _inner(equation)
            for inner in _equations(branch)
        ):
            return self._cond(equation, inputs, scope._replace(is_eager=False), origin)
        is_division = name == "div" and self._divides_truly(*inputs)

        def apply(*values: Any, **changed: Any) -> Sequence[Any]:
            if is_division:  # XLA cannot invert a divisor that is tied to the dividend.
                values = values[0], jnp.where(jnp.isnan(values[0]), jnp.nan, values[1])
            result = equation.primitive.bind(*values, **equation.params | changed)
            return result if equation.primitive.multiple_results else [result]

        outputs = tuple(self.new(var.aval) for var in equation.outvars)
        op = Op(name, tuple(inputs), outputs, apply, equation.params, origin)
        scope.steps.append(self._draw(op, mark, scope) if mark else op)
        return outputs

    def _divides_truly(self, dividend: Var, divisor: Var) -> bool:
        """Tell whether a plain call divides. XLA inverts a constant or broadcast divisor first."""
        kind = self.types[divisor]
        is_whole_array = kind.shape == self.types[dividend].shape
        is_float = jnp.issubdtype(kind.dtype, jnp.floating)
        return is_float and is_whole_array and divisor not in self._folded

    def _draw(self, call: Op, mark: Mark, scope: _Scope) -> Step:
        key, *params = own = call.inputs[-1 - len(mark.family.parameters) :]
        shapes = tuple(self.types[var].shape for var in (*own, *call.outputs))
        if not _is_key(self.types[key]) or mark.shapes != shapes:
            return call
        self._names[mark.name] += 1
        count = self._names[mark.name]
        label = mark.name if count == 1 else f"{mark.name}#{count}"
        if count > 1:  # The model may have a site of this very name too.
            self._names[label] += 1
        site = Site(label, mark.family, mark.shapes[-1], scope.loops, mark.outcomes, mark.location)
        return Draw(site, tuple(params), call.outputs[0], scope.guard, key, call)

    def _direct_draw(
        self, equation: Any, inputs: list[Var], match: _Match, scope: _Scope, origin: Origin
    ) -> list[Var]:
        """Read a call of `jax.random` as a draw in the dtype that NumPyro gives, and a cast."""
        sampler, (key, *arrays), result = SAMPLERS[match.name], inputs, equation.outvars[0].aval
        family, batch = sampler.family, self.types[key].shape
        scope = scope._replace(is_eager=False, origin=origin)

        def inlined(function: Callable[..., Any], given: Sequence[Var]) -> list[Var]:
            closed = jax.make_jaxpr(function)(*(self.types[var] for var in given))
            return self.inline(closed, given, scope)

        def parameters(*values: Any) -> Sequence[Any]:
            aligned = (
                jnp.expand_dims(x, range(len(batch), len(batch) + result.ndim - x.ndim))
                if is_batched
                else x
                for x, is_batched in zip(values, match.are_batched, strict=True)
            )
            return sampler.parameters(result.dtype, *aligned)

        drawn = jax.ShapeDtypeStruct(
            result.shape, jnp.result_type(int if family.is_discrete else float)
        )

        def apply(*values: Any) -> Sequence[Any]:
            return [equation.primitive.bind(*values, **equation.params)[0].astype(drawn.dtype)]

        assert self._own_file is not None
        output, where = self.new(drawn), location_of(origin, self._own_file)
        outcomes = range(2) if result.dtype == bool else None
        label = f"jax.random.{match.name}"
        site = Site(label, family, result.shape, scope.loops, outcomes, where, is_direct=True)
        call = Op("jit", tuple(inputs), (output,), apply, equation.params, origin)
        params = tuple(inlined(parameters, arrays))
        scope.steps.append(Draw(site, params, output, scope.guard, key, call))
        return inlined(lambda value: value.astype(result.dtype), [output])

    def _scan(self, equation: Any, inputs: list[Var], scope: _Scope) -> list[Var]:
        params, body = equation.params, _open(equation.params["jaxpr"])
        if "ft_in" in params:  # JAX has this parameter from version 0.11.
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        inside = [self.new(var.aval) for var in body.invars[fixed:]]
        inner = _Scope([], (*scope.loops, params["length"]), scope.guard, origin=scope.origin)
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

    def _cond(self, equation: Any, inputs: list[Var], scope: _Scope, origin: Origin) -> list[Var]:
        """Run every branch and select, as vmap would."""
        (index, *operands), branches = inputs, equation.params["branches"]

        def add(name: str, reads: Sequence[Var], avals: Sequence[Any], apply: Any) -> list[Var]:
            outputs = [self.new(aval) for aval in avals]
            scope.steps.append(Op(name, tuple(reads), tuple(outputs), apply, origin=origin))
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
