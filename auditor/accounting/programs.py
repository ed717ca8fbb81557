"""Runs a traced model on a tape.

Draws, and operations on values whose noise is open, run one at a time. The stretches between them
are compiled, so a run costs about what a plain one does.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import expit, softmax

from auditor.accounting.draws import Place
from auditor.accounting.primitives import followed
from auditor.accounting.rules import Rules, shadow_of, value_of
from auditor.accounting.runs import Obstacle
from auditor.accounting.tape import Noisy, Tape
from auditor.backends.compiled import CompiledRunner
from auditor.core.releases import LOW_BITS, has_vast_integer
from auditor.program.families import LocationScale
from auditor.program.flow import Flow, Flows, analyse
from auditor.program.interpreter import compiled, run_without_draws
from auditor.program.ir import Draw, Loop, Op, Origin, Program, Site, Step, Var
from auditor.program.jaxprs import evaluate, location_of, read_body
from auditor.program.keys import releases_key
from auditor.program.samplers import SAMPLERS
from auditor.program.uses import Uses
from auditor.spec.datasets import Dataset, columns

Values = dict[Var, Any]


def execute(runner: CompiledRunner, dataset: Dataset, tape: Tape) -> None:
    """Run the model once, and write its release to the tape."""
    program = runner.program(dataset)
    if program is None:
        raise Obstacle("a plate is empty")
    if not isinstance(program, Program):
        tape.form = program
        return
    stepper = _stepper(program, runner.setting.mechanism.file)
    key = None
    if program.reads(program.key):
        others = Place(next(iter(program.untrusted.values()), "a sampler of jax.random"))
        key = jax.random.key(tape.draws.seed(stepper.other_place or others, None))
    leaves = stepper.run(Rules(tape), columns(dataset), key)
    Rules(tape).close(*leaves)
    if stepper.shows_key:
        known = tape.draws.identities
        draws = enumerate(tape.draws.register.draws)
        tape.draws.entangled.update(number for number, draw in draws if draw.place in known)
    arrays = [_on_host(value_of(leaf)) for leaf in leaves]
    # A float cannot tell a huge integer from the next one, and its low bits can.
    arrays += [each % LOW_BITS for each in arrays if has_vast_integer(each)]
    tape.form = program.structure
    tape.release = np.concatenate([np.zeros(0), *(each.ravel().astype(float) for each in arrays)])
    floats = (jnp.finfo(x.dtype).eps for x in arrays if jnp.issubdtype(x.dtype, jnp.floating))
    tape.spacing = float(max(floats, default=0.0))


@lru_cache(maxsize=16)
def _stepper(program: Program, own_file: str) -> "_Stepper":
    return _Stepper(program, own_file)


def _on_host(value: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _place(name: str, location: str | None) -> Place:
    file, _, line = (location or "").rpartition(":")
    return Place(name, file, int(line)) if line.isdigit() else Place(name)


def _computed_from_data(program: Program) -> set[Var]:
    """Find the variables that read the data, even where they come out as 0."""

    def of_draw(draw: Draw, flows: Flows) -> Flow:
        return Flow.DATA if any(Flow.DATA in flows[var] for var in draw.inputs) else Flow.NONE

    return {var for var, flow in analyse(program, of_draw).items() if Flow.DATA in flow}


class _Stepper:
    """This runs one program, and keeps what it has compiled."""

    def __init__(self, program: Program, own_file: str, *, is_body: bool = False) -> None:
        self._program, self._own_file, self._uses = program, own_file, Uses(program)
        self._stretches: dict[tuple[Step, ...], Callable[[Values], None]] = {}
        self._bodies: dict[Op, _Stepper] = {}
        self._zeros: dict[Var, bool] = {}
        self._drawing: set[Step] = set()
        # A loop's body is traced apart, so its draws may have no line but the loop's.
        self._fallback: str | None = None
        self._of_data = set() if is_body else _computed_from_data(program)
        self.shows_key = releases_key(program)
        self.other_place = next((_place("its sampler", at) for at in program.untrusted if at), None)
        self._find_draws(program.steps)

    def _find_draws(self, steps: Sequence[Step]) -> bool:
        for step in steps:
            if isinstance(step, Loop):
                draws = self._find_draws(step.body)
            elif isinstance(step, Op) and step.name == "while":
                inner = read_body(step.params["body_jaxpr"], self._own_file)
                body = _Stepper(inner, self._own_file, is_body=True)
                self._bodies[step], draws = body, bool(body._drawing)
                body._fallback = location_of(step.origin, self._own_file)
            else:
                draws = isinstance(step, Draw) or bool(step.site) or self._is_shuffle(step)
            if draws:
                self._drawing.add(step)
            elif isinstance(step, Op) and step.name == "random_bits" and not self.other_place:
                self.other_place = self._place_of(step.origin, "jax.random")
        return not self._drawing.isdisjoint(steps)

    def _is_shuffle(self, op: Op) -> bool:
        """Tell whether these are random bits that only serve as the keys of a sort."""
        if op.name != "random_bits" or len(self._program.types[op.outputs[0]].shape) != 1:
            return False
        users = [use.step for use in self._uses.of(op.outputs[0])]
        return len(users) == 1 and isinstance(users[0], Op) and users[0].name == "sort"

    def _place_of(self, origin: Origin | None, name: str) -> Place:
        return _place(name, location_of(origin, self._own_file))

    def run(self, rules: Rules, data: Sequence[Any], key: Any) -> list[Any]:
        program = self._program
        known = {
            **program.constants,
            program.key: key,
            **dict(zip(program.data, data, strict=True)),
        }
        self._block(rules, program.steps, known, program.release)
        return [known[var] for var in program.release]

    def _block(self, rules: Rules, steps: Sequence[Step], known: Values, results: Any) -> None:
        waiting: list[Step] = []
        awaited: set[Var] = set()

        def flush() -> None:
            if waiting:
                self._stretch(tuple(waiting), steps, results)(known)
            waiting.clear()
            awaited.clear()

        for step in steps:
            inputs = set(step.inputs) - set(step.outputs)
            noisy = [known[var] for var in inputs - awaited if shadow_of(known.get(var))]
            if noisy or step in self._drawing:
                if not awaited.isdisjoint(inputs):
                    flush()
                if self._by_itself(rules, step, known):
                    continue
                rules.close(*noisy)
            waiting.append(step)
            awaited.update(step.outputs)
        flush()

    def _stretch(
        self, stretch: tuple[Step, ...], block: Sequence[Step], results: Sequence[Var]
    ) -> Callable[[Values], None]:
        if stretch not in self._stretches:
            made = {var for step in stretch for var in step.outputs}
            read = {var for step in stretch for var in step.inputs}
            inputs = tuple(sorted(read - made - set(self._program.constants)))
            wanted = {var for step in set(block) - set(stretch) for var in step.inputs}
            outputs = sorted(made & (wanted | set(results)))
            part = replace(self._program, steps=stretch, data=inputs, release=())

            @partial(compiled, quick_compile=True)
            def compute(*values: Any) -> list[Any]:
                found = run_without_draws(part, values).known
                return [found[var] for var in outputs]

            def run(known: Values) -> None:
                computed = compute(*(value_of(known[var]) for var in inputs))
                known.update(zip(outputs, computed, strict=True))

            self._stretches[stretch] = run
        return self._stretches[stretch]

    def _by_itself(self, rules: Rules, step: Step, known: Values) -> bool:
        """Run a step outside the compiled stretches, unless it has no rule."""
        if isinstance(step, Loop):
            self._loop(rules, step, known)
            return True
        if isinstance(step, Draw):
            outputs: Any = [self._draw(rules, step, known)]
        elif step in self._bodies:
            outputs = self._while(rules, step, [known[var] for var in step.inputs])
        elif step in self._drawing:
            outputs = self._draw_by_key(rules, step, [known[var] for var in step.inputs])
        else:
            place = partial(self._place_of, step.origin, {"div": "/"}.get(step.name, "*"))
            types = [self._program.types[var] for var in step.outputs]
            outputs = followed(
                rules,
                step,
                [known[var] for var in step.inputs],
                types,
                place,
                has_data=step.outputs[0] in self._of_data,
            )
        if outputs is not None:
            known.update(zip(step.outputs, outputs, strict=True))
        return outputs is not None

    def _loop(self, rules: Rules, loop: Loop, known: Values) -> None:
        carried = [known[carry.initial] for carry in loop.carries]
        written: list[list[Any]] = [[None] * loop.length for _ in loop.writes]
        wholes = [_sliceable(known[read.whole]) for read in loop.reads]
        for turn in range(loop.length)[:: -1 if loop.reverse else 1]:
            for carry, value in zip(loop.carries, carried, strict=True):
                is_bare = np.isscalar(value)
                known[carry.before] = self._cast(carry.before, value) if is_bare else value
            for read, whole in zip(loop.reads, wholes, strict=True):
                shadow, part = shadow_of(whole), value_of(whole)[turn]
                known[read.part] = Noisy(np.array(part), shadow.at(turn)) if shadow else part
            self._block(rules, loop.body, known, loop.results)
            carried = [known[carry.after] for carry in loop.carries]
            for parts, write in zip(written, loop.writes, strict=True):
                parts[turn] = known[write.part]
        known.update(zip((carry.final for carry in loop.carries), carried, strict=True))
        for parts, write in zip(written, loop.writes, strict=True):
            known[write.whole] = self._stacked(rules, write.whole, parts)

    def _stacked(self, rules: Rules, var: Var, parts: Sequence[Any]) -> Any:
        kind = self._program.types[var]
        if not parts or jax.dtypes.issubdtype(kind.dtype, jax.dtypes.prng_key):
            return jnp.stack(parts) if parts else jnp.zeros(kind.shape, kind.dtype)

        def stack(*arrays: Any) -> np.ndarray:
            return np.stack(arrays)

        return rules.copy(parts, stack, lambda: stack(*map(value_of, parts)))

    def _while(self, rules: Rules, op: Op, operands: list[Any]) -> list[Any]:
        tested = op.params["cond_nconsts"]
        fixed = tested + op.params["body_nconsts"]
        state, test, reads = operands[fixed:], *_test_of(op)
        while True:
            given = [*operands[:tested], *state]
            rules.close(*(given[at] for at in reads))
            if not np.asarray(test(*map(value_of, given))).all():
                return state
            state = self._bodies[op].run(rules, [*operands[tested:fixed], *state], None)

    def _cast(self, var: Var, value: Any) -> np.ndarray:
        kind = self._program.types[var]
        return np.array(np.broadcast_to(value, kind.shape), kind.dtype)

    def _draw(self, rules: Rules, draw: Draw, known: Values) -> Any:
        kind, first = self._program.types[draw.output], draw.params[0]
        if not np.all(value_of(known[draw.guard])):
            return np.zeros(kind.shape, kind.dtype)
        if first not in self._zeros:
            is_located = isinstance(draw.site.family, LocationScale)
            value = self._uses.constant_value(first) if is_located else None
            self._zeros[first] = value is not None and not value.any()
        params = [known[var] for var in draw.params]
        return _sampled(rules, draw.site, None, params, kind.dtype, is_zero=self._zeros[first])

    def _draw_by_key(self, rules: Rules, op: Op, operands: list[Any]) -> list[Any] | None:
        """Make a draw whose key may repeat, and so is its identity."""
        site, kind = (
            op.site and replace(op.site, location=op.site.location or self._fallback),
            self._program.types[op.outputs[0]],
        )
        if site is None:
            place = self._place_of(op.origin, "jax.random.permutation")
            if rules.tape.draws.is_constant(place):
                return None
            count, identity = kind.shape[0], _on_host(operands[0]).tobytes()
            return [
                np.argsort(rules.tape.draws.order(place, identity, count, count)).astype(kind.dtype)
            ]
        if site.is_direct:
            key, *arrays = operands
            rules.close(*arrays)
            sampler = SAMPLERS[site.label.rpartition(".")[2]]
            drawn_as = op.params["jaxpr"].out_avals[0].dtype
            params = list(sampler.parameters(drawn_as, *(jnp.asarray(value_of(x)) for x in arrays)))
            if site.family.distribution is dist.DiscreteUniform:
                params[1] = np.maximum(params[1] - 1, params[0])
        else:
            key, *params = operands[-1 - len(site.family.parameters) :]
        keys = _on_host(key).reshape(math.prod(key.shape), -1)
        is_batched = key.ndim and (
            any(map(np.ndim, params)) or len(np.unique(keys, axis=0)) < len(keys)
        )
        if is_batched or rules.tape.draws.is_constant(_place_of_site(site)):
            return None
        is_zero = shadow_of(params[0]) is None and not np.any(value_of(params[0]))
        return [_sampled(rules, site, keys.tobytes(), params, kind.dtype, is_zero=is_zero)]


def _sliceable(whole: Any) -> Any:
    is_key = jax.dtypes.issubdtype(value_of(whole).dtype, jax.dtypes.prng_key)
    return whole if is_key or isinstance(whole, Noisy) else np.asarray(whole)


@lru_cache(maxsize=64)
def _test_of(op: Op) -> tuple[Callable[..., Any], list[int]]:
    """Compile a `while`'s condition, and list the arguments that it reads."""
    closed = op.params["cond_jaxpr"]
    body = read_body(closed, "")
    reads = [at for at, var in enumerate(body.data) if body.reads(var)]
    return compiled(lambda *given: evaluate(closed, *given)[0], quick_compile=True), reads


def _place_of_site(site: Site) -> Place:
    return _place(site.label.partition("#")[0], site.location)


def _sampled(
    rules: Rules, site: Site, identity: Hashable, params: list[Any], dtype: Any, *, is_zero: bool
) -> Any:
    """Draw a site's value from the tape."""
    tape, family, shape = rules.tape, site.family, site.shape
    who, kind = (_place_of_site(site), identity), family.distribution
    is_located = isinstance(family, LocationScale)
    rules.close(*params[is_located:])
    first, last = (np.asarray(value_of(params[at]), float) for at in (0, -1))
    if isinstance(family, LocationScale):
        is_mixed = kind is dist.MultivariateNormal
        noise = tape.noise(*who, family.law, 1.0 if is_mixed else last, shape, dtype)
        if is_mixed:
            column = rules.keep(noise, lambda: noise.value[..., None])
            mixed = rules.matmul(last, column, lambda: last @ column.value)
            noise = rules.keep(mixed, lambda: np.array(mixed.value[..., 0], dtype))
        centre = params[0] if isinstance(params[0], Noisy) else np.asarray(params[0])
        return rules.centred(noise, centre, is_zero=is_zero)
    is_logits = family.parameters == ("logits",)
    if kind is dist.Exponential:
        return tape.noise(*who, "exponential", 1 / first, shape, dtype)
    if kind in (dist.GeometricProbs, dist.GeometricLogits) and np.ptp(first) == 0:
        rate = np.logaddexp(0, first.max()) if is_logits else -np.log1p(-first.max())
        return tape.noise(*who, "geometric", 1 / rate, shape, dtype)
    if kind is dist.Uniform and not first.any() and np.all(np.abs(last - 1) < 1e-6):
        return tape.uniform(*who, shape, dtype)
    if kind in (dist.BernoulliProbs, dist.BernoulliLogits):
        drawn = rules.coins(*who, expit(first) if is_logits else first, shape)
    elif kind in (dist.CategoricalProbs, dist.CategoricalLogits):
        masses = softmax(first, axis=-1) if is_logits else first
        drawn = rules.categories(*who, masses, shape)
    elif kind is dist.DiscreteUniform and first.size == last.size == 1:
        drawn = first.item() + tape.draws.picks(*who, int((last - first).item()) + 1, shape)
    else:
        given = [np.asarray(value_of(each), float) for each in params]
        seed = tape.draws.seed(*who, hash(tuple(each.tobytes() for each in given)))
        uniforms = np.random.default_rng(seed).random(family.noise_shape(shape))
        family.prepare(uniforms)
        drawn = _sampler(site)(given, uniforms)
    return np.array(np.broadcast_to(drawn, shape), dtype)


@lru_cache(maxsize=64)
def _sampler(site: Site) -> Callable[..., Any]:
    return compiled(partial(site.family.sample, shape=site.shape), quick_compile=True)
