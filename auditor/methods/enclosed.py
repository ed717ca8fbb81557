"""Bounds the loss of a rare event through a map that only encloses its operand, such as a clip.

The event is that every value in the enclosure lies in a half-space H. So it is part of H, whose
probability is known, and real runs on noise drawn from H show how large a part.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array

from auditor.backends.decoded import EnclosingRunner
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Entry, Linear
from auditor.job import Finding
from auditor.methods.base import Method
from auditor.methods.confirming import Doubling, confirm
from auditor.methods.rare_events import RareEvent, TiltedTrial, propose_rare_event
from auditor.methods.retrial import Kind, Retrial
from auditor.methods.trial import BOUNDS
from auditor.program.affine import is_affine, laws_by_draw
from auditor.program.families import LocationScale
from auditor.program.interpreter import compiled, interpret
from auditor.program.ir import Program, Site
from auditor.program.noise import by_site, rows_of
from auditor.search.pairs import affordable_pairs, climb
from auditor.spec.claims import EventClaim
from auditor.spec.datasets import Pair, columns
from auditor.stats.betting import margin_in_nats

_MOST_PAIRS, _MOST_DRAWS = 40, 2**12
_PILOT_DRAWS, _BATCH = 4096, 512
_SHARE_OF_RUNS, _MOST_RUNS, _FIRST_RUNS = 0.5, 8_000_000, 2**17
# A bound that is this share of its estimate is not worth more runs.
_SETTLED = 0.98


class EnclosedTail(Method[RareEvent]):
    """This method confirms a half-space of Gaussian and Laplace noise, seen through enclosures.

    Guarantee: finite-sample, as that of `TiltedTrial`.
    Assumes: the enclosures of `program.recovery`, of values that are affine in the noise.
    """

    chosen_by = ("auto", "trace")

    def applies(self) -> bool:
        runner = self.job.runner
        if not (isinstance(runner, EnclosingRunner) and isinstance(self.job.claim, EventClaim)):
            return False
        self._runner, program = runner, runner.inner.typical_program
        if program is None or rows_of(program.sites) > _MOST_DRAWS:
            return False
        return is_affine(program) and {*laws_by_draw(program)} <= {"normal", "laplace"}

    def search(self, error_rate: float) -> Sequence[RareEvent]:
        job, margin = self.job, margin_in_nats(error_rate / BOUNDS)
        runs = job.budget.set_aside(_SHARE_OF_RUNS, min(self._runner.default_runs, _MOST_RUNS))
        self._last_run, seed, events = job.budget.used + runs, job.fresh_seed(), list[RareEvent]()

        def score(pair: Pair) -> float | None:
            if self._last_run - job.budget.used < max(0.8 * runs, 4 * _PILOT_DRAWS):
                return None
            found = [x for way in (pair, pair.reversed()) if (x := self._event(way, margin, seed))]
            events.extend(found)
            return max((event.forecast for event in found), default=0.0)

        climb(job, score, affordable_pairs(job, _MOST_PAIRS), time_share=0.2, resolution=1e-3)
        best = max((event.forecast for event in events), default=0.0)
        return [event for event in events if event.forecast > 0.99 * best][:1]

    def _event(self, pair: Pair, margin: float, seed: int) -> RareEvent | None:
        """Propose a half-space, and discount its forecast by the share that stays in sight."""
        job, runner = self.job, self._runner
        rare = propose_rare_event(replace(job, runner=runner.inner), pair, margin)
        programs = runner.matching_programs(pair)
        if not (rare and rare.forecast > 0 and programs and programs[0].sites == programs[1].sites):
            return None
        line, sign = rare.projected, math.copysign(1, rare.projected.gap)
        own = line.statistic
        own = Linear(np.array([own.row]), np.ones(1)) if isinstance(own, Entry) else own
        assert isinstance(own, Linear)
        statistic = runner.least(Linear(own.rows, sign * own.weights))
        laws, slopes = laws_by_draw(line.programs[1]), line.slopes[1]
        parts = [(laws == law) & (slopes != 0) for law in ("normal", "laplace")]
        moves = rare.tail.shift(abs(line.gap))

        def contains(drawn: Sequence[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
            """Tell which draws are in the event: on a once they are shifted, and on b."""
            shape = laws.size, drawn[0].shape[1]
            on_b = np.where(
                laws[:, None] == "normal", rng.normal(size=shape), rng.laplace(size=shape)
            )
            on_a = on_b.copy()
            for part, values, move in zip(parts, drawn, moves, strict=True):
                on_a[part], on_b[part] = values + move[:, None], values
            edge, sides = sign * line.centre + rare.tail.threshold, (on_a, on_b)
            return [
                statistic(_run(program, columns(dataset), noise)) > edge
                for program, dataset, noise in zip(programs, pair, sides, strict=True)
            ]

        job.spend(_PILOT_DRAWS)
        rng = np.random.default_rng(seed)
        seen = contains(rare.tail.draw(rng, _PILOT_DRAWS), rng)[0]
        if not seen.any():
            return None
        log_q = rare.tail.log_ceiling + np.log(seen.sum() / _PILOT_DRAWS)
        assert isinstance(job.claim, EventClaim)
        with np.errstate(all="ignore"):
            loss = float(np.fmax(job.claim._event_loss(log_q + rare.log_ratio, log_q), 0.0))
        upright = line._replace(statistic=statistic, centre=sign * line.centre, gap=abs(line.gap))
        # The widths of the limits grow as the share falls.
        forecast = min(loss, rare.forecast) * (1 - 0.01 / math.sqrt(seen.mean()))
        return rare._replace(forecast=forecast, projected=upright, contains=contains)

    def confirm(self, witnesses: Sequence[RareEvent], errors: ErrorBudget) -> Iterator[Finding]:
        job, budget = self.job, self.job.budget

        def is_enough(found: Finding) -> bool:
            return not budget.is_given and found.lower > _SETTLED * (found.estimate or 0.0)

        trial = TiltedTrial(job, witnesses[0], errors)
        schedule = Doubling(_FIRST_RUNS, self._last_run - budget.used, is_enough, time_share=0.5)
        return (found for found in confirm(job, [trial], schedule) if found.lower > 0)

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        is_own = retrial.witness.kind is Kind.TILTED and self.applies()
        return self._tilted_again(retrial) if is_own else None

    def _tilted_again(self, retrial: Retrial) -> Iterator[Finding]:
        retrial.count_common_event()
        if events := self.search(retrial.for_event.rate):
            yield from self.confirm(events, retrial.for_event)
        retrial.require_rare_event()


def _run(program: Program, data: list[np.ndarray], standard: np.ndarray) -> np.ndarray:
    """Run a program on columns of standard noise, and give the releases as `Runner.run` does."""
    runs = standard.shape[1]
    padded = np.pad(standard, ((0, 0), (0, _BATCH - runs % _BATCH)))
    batches = np.split(padded, padded.shape[1] // _BATCH, axis=1)
    entries = np.hstack([_on_standard_noise(program)(batch, data) for batch in batches])
    return np.vstack([np.full(runs, program.structure.code), entries[:, :runs]])


@lru_cache(maxsize=8)
def _on_standard_noise(program: Program) -> Callable[..., Any]:
    def visit(site: Site, params: list[Array], _: Array, standard: Array) -> Any:
        assert isinstance(site.family, LocationScale)
        return site.family.affine(params, standard), ()

    def one(standard: Array, data: list[Array]) -> Array:
        return interpret(program, data, None, by_site(program.sites, standard), visit).entries

    return compiled(jax.vmap(one, (1, None), 1), quick_compile=True)
