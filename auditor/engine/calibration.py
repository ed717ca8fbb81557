"""Finds where a parameter just meets the claim: by proof, by accounting and by audit."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from auditor.accounting.accountant import Accountant
from auditor.backends.budget import Budget
from auditor.core.error_budget import ErrorBudget
from auditor.engine.comparison import Comparison
from auditor.engine.runners import RunnerCache
from auditor.engine.series import SearchAlone
from auditor.errors import AuditError, display_path
from auditor.job import Job
from auditor.options import DEFAULT_DELTA, DEFAULT_FAILURE_PROBABILITY, Options
from auditor.report.calibration import Calibration
from auditor.report.model import Fields
from auditor.spec.arguments import real_number
from auditor.spec.cases import Case, expand
from auditor.spec.mechanism import Mechanism, defaults_of, require_known
from auditor.spec.relaxations import PopulationClaim
from auditor.version import __version__

_DEFAULT_SECONDS = 45.0
_GRID, _DIGITS, _PRECISION, _MOST_STEPS = 5, 6, 2e-4, 16
# Refutation is tried at these shares past the edge, in so many audits.
_OFFSETS, _AUDITS = np.geomspace(0.002, 2.0, 15), 4
_RUNS_PER_AUDIT, _SECONDS_PER_AUDIT, _SECONDS_TO_REPLAY = 2_000_000, 4.0, 8.0
# A loss that falls by less than this share, as a grid's error may make it, still counts as rising.
_NOISE = 2e-3


class _Figure(NamedTuple):
    """This is a loss at one value of the parameter, as a multiple of the claim."""

    ratio: float
    is_met: bool
    # This says why there is no figure.
    reason: str | None = None


_NONE = _Figure(math.inf, False)
Measure = Callable[[float], _Figure]


class Calibrator:
    """A calibrator varies one parameter of one mechanism, whose claims must all be met."""

    def __init__(
        self,
        mechanism: Mechanism,
        parameter: str,
        between: Any,
        overrides: Mapping[str, Any],
        options: Options,
        on_step: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._mechanism, self._parameter, self._overrides = mechanism, parameter, overrides
        self._options, self._on_step = options, on_step
        self._low, self._high = _range_of(between)
        require_known([parameter], defaults_of(mechanism), "cannot calibrate", mechanism.location)
        if parameter in overrides:
            raise AuditError(
                f"{parameter} is both set and calibrated. Leave it out of what is set."
            )
        self._runners, self._errors = RunnerCache(options), ErrorBudget(1 - options.confidence)
        self._seconds, self._started = options.time or _DEFAULT_SECONDS, time.monotonic()
        self._failures: dict[float, AuditError] = {}
        self._notes: list[str] = []
        self._is_whole = False
        self._cases = cache(self._expanded)
        self._proved, self._replayed = (
            cache(partial(self._figure, x)) for x in (self._proof, self._replay)
        )

    def run(self) -> Calibration:
        """Find the three values.

        Guarantee: the claim is proved at `proved_at` itself, and is false at `refuted_at` with the
        given confidence. Nothing is said of the values that were not tried.
        """
        with jax.enable_x64(True):
            grid = self._grid()
            proved_at, unproved = self._edge(self._proved, grid, "proved")
            covered_at, uncovered = proved_at, unproved
            if proved_at is None or self._may_cover_more(proved_at, unproved):
                covered_at, uncovered = self._edge(self._covered, grid, "covered")
            measure = (
                self._covered if covered_at != proved_at or proved_at is None else self._proved
            )
            figures = [measure(value) for value in grid]
            refuted_at = self._refuted(grid, figures, covered_at, uncovered)
            best = covered_at if proved_at is None else proved_at
            case = self._cases(grid[len(grid) // 2] if best is None else best)[0]
            self._note_outcome(grid, figures, proved_at, covered_at)
            risk = self._risk(case) if best is not None and case.setting.loss else None
        return Calibration(
            version=__version__,
            seed=self._options.seed,
            confidence=self._options.confidence,
            mechanism=self._mechanism.name,
            file=display_path(self._mechanism.file),
            params=Fields({k: x for k, x in case.setting.params.items() if k != self._parameter}),
            parameter=self._parameter,
            between=[self._low, self._high],
            claims=[
                Fields(each.claim._as_data())
                for each in self._cases(case.setting.params[self._parameter])
            ],
            proved_at=proved_at,
            covered_at=covered_at,
            refuted_at=refuted_at,
            is_monotone=_is_monotone(figures),
            risk=risk,
            seconds=round(time.monotonic() - self._started, 3),
            notes=self._notes,
        )

    def _is_late(self, share: float) -> bool:
        return time.monotonic() - self._started > share * self._seconds

    def _value(self, number: float) -> float:
        """Round a value, so that what is printed is exactly what was tried."""
        inside = min(max(float(f"{number:.{_DIGITS}g}"), self._low), self._high)
        return round(min(max(number, self._low), self._high)) if self._is_whole else inside

    def _grid(self) -> list[float]:
        """Give the values to start from. A count is told by its refusing a fraction."""
        is_wide = self._low > 0 and self._high > 10 * self._low
        numbers = (np.geomspace if is_wide else np.linspace)(self._low, self._high, _GRID).tolist()
        default = defaults_of(self._mechanism)[self._parameter]
        if type(default) is int and self._low % 1 == 0 == self._high % 1:
            fraction = math.floor(numbers[_GRID // 2]) + 0.5
            self._proved(fraction)
            self._is_whole = self._failures.pop(fraction, None) is not None
        grid = list(dict.fromkeys(map(self._value, numbers)))
        for value in grid:
            self._proved(value)
        if working := [value for value in grid if value not in self._failures]:
            return grid if grid[len(grid) // 2] in working else working
        raise self._failures[grid[len(grid) // 2]]

    def _expanded(self, value: float) -> list[Case]:
        cases = expand([self._mechanism], {**self._overrides, self._parameter: value})
        if len({id(case.setting) for case in cases}) > 1:
            name = next(
                x for x in self._mechanism.sweep if x not in (self._parameter, *self._overrides)
            )
            raise AuditError(
                f"{self._mechanism.name} sweeps {name}, and each value has its own answer. "
                f"Set one, as in --set {name}={next(iter(self._mechanism.sweep[name]))}.",
                self._mechanism.location,
            )
        return cases

    def _figure(self, of_job: Callable[[Job], _Figure], value: float) -> _Figure:
        """Measure every claim at a value, and give the figure of the one that is met least."""
        self._on_step(f"{self._parameter} = {value:g}")
        figures = []
        try:
            for case in self._cases(value):
                figure = self._runners.run(
                    case,
                    of_job,
                    Budget(None, _SECONDS_TO_REPLAY),
                    stream=(0,),
                    errors=ErrorBudget(0.0),
                    on_progress=lambda _: None,
                )
                figures.append(figure)
        except AuditError as error:
            self._failures[value] = error
            return _NONE
        return max(figures, key=lambda figure: (not figure.is_met, figure.ratio))

    def _proof(self, job: Job) -> _Figure:
        proof = self._runners.proof(job, job.domain)
        return _figure_of(job, proof.loss, proof.shows(job.claim), proof.reason)

    def _replay(self, job: Job) -> _Figure:
        if isinstance(job.stated_claim, PopulationClaim):
            return _NONE
        accountant = Accountant(job, self._options.seed)
        accountant.explore(None)
        found = accountant.fields(is_verified=False)
        is_covered = bool(accountant.worst and accountant.worst.is_covered)
        return _figure_of(job, found.loss, is_covered, found.reason)

    def _covered(self, value: float) -> _Figure:
        proved = self._proved(value)
        return (
            proved if proved.is_met else min(self._replayed(value), proved, key=lambda x: x.ratio)
        )

    def _may_cover_more(self, proved_at: float, unproved: float | None) -> bool:
        """Tell whether replay covers a value clearly past the last that was proved."""
        if unproved is None:
            return False
        step = 1 if self._is_whole else 0.005 * abs(proved_at)
        return self._replayed(
            self._value(proved_at + math.copysign(step, unproved - proved_at))
        ).is_met

    def _edge(
        self, measure: Measure, grid: list[float], word: str
    ) -> tuple[float | None, float | None]:
        """Give the last value that meets the claim, and the next one, which does not."""
        seen = {value: measure(value) for value in grid}
        if not (met := [value for value in grid if seen[value].is_met]):
            return None, None
        crossings = [
            (x, y) for x, y in itertools.pairwise(grid) if seen[x].is_met != seen[y].is_met
        ]
        if not crossings:
            return max(met, key=lambda value: seen[value].ratio), None
        ends = sorted(crossings[0], key=lambda value: not seen[value].is_met)
        is_relative = min(ends) > 0

        def excess(place: float) -> float:
            value = self._value(math.exp(place) if is_relative else place)
            if self._is_late(0.7):
                raise TimeoutError
            figure = measure(value)
            if min(ends) <= value <= max(ends):
                ends[not figure.is_met] = value
            size = min(abs(math.log(max(figure.ratio, 1e-20))), 20.0) + 1e-7
            return -size if figure.is_met else size

        places = np.log(ends) if is_relative else np.array(ends, float)
        tolerance = _PRECISION * (1 if is_relative else float(np.ptp(places)))
        try:
            scipy.optimize.brentq(excess, *places, xtol=tolerance, maxiter=_MOST_STEPS, disp=False)
            while self._is_whole and abs(ends[0] - ends[1]) > 1:
                excess(math.log(sum(ends) / 2) if is_relative else sum(ends) / 2)
        except TimeoutError:
            self._notes.append(
                f"time ran out: the last value that is {word} lies between {ends[0]:g} and "
                f"{ends[1]:g}. Raise --time, or narrow the range"
            )
        return ends[0], ends[1]

    def _refuted(
        self, grid: list[float], figures: list[_Figure], met: float | None, unmet: float | None
    ) -> float | None:
        """Bisect, by audits, for the refuted value that is nearest to those that meet the claim."""
        audits = self._errors.split(_AUDITS + 2, "an audit")
        if met is not None and unmet is None:
            return None
        if met is None or unmet is None:
            safest = min(zip(figures, grid, strict=True), key=lambda each: each[0].ratio)
            ends = [safest[1]] if safest[0].ratio < math.inf else []
            ends += [x for x in (grid[0], grid[-1]) if x not in ends]
            if (is_first := self._is_refuted(ends[0], audits.pop())) and safest[0].ratio < math.inf:
                return ends[0]
            is_last = self._is_refuted(ends[-1], audits.pop())
            if is_first == is_last:
                return ends[0] if is_first else None
            start, end = (ends[-1], ends[0]) if is_first else (ends[0], ends[-1])
            values = (np.geomspace if min(start, end) > 0 else np.linspace)(start, end, 17)[1:-1]
            found: float | None = end
        else:
            size = abs(met) or self._high - self._low
            is_down = unmet < met
            values = (
                met / (1 + _OFFSETS)
                if is_down and self._low > 0
                else met + (-1) ** is_down * size * _OFFSETS
            )
            found = None
        left = [value for value in dict.fromkeys(map(self._value, values)) if value != met]
        while left and audits and not self._is_late(0.85):
            middle = len(left) // 2
            if self._is_refuted(left[middle], audits.pop()):
                found, left = left[middle], left[:middle]
            else:
                left = left[middle + 1 :]
        return found

    def _is_refuted(self, value: float, errors: ErrorBudget) -> bool:
        self._on_step(f"auditing {self._parameter} = {value:g}")
        errors.spend()
        options = replace(
            self._options,
            confidence=1 - errors.rate,
            samples=self._options.samples or _RUNS_PER_AUDIT,
            time=None
            if self._options.samples
            else _SECONDS_PER_AUDIT * self._seconds / _DEFAULT_SECONDS,
        )
        with suppress(AuditError):
            audit = SearchAlone(self._cases(value), options)
            audit.run(keep_going=False)
            return any(result.verdict == "violated" for result in audit.report().results)
        return False

    def _risk(self, case: Case) -> Fields:
        self._on_step("measuring the risk")
        options = replace(self._options, time=None if self._options.samples else self._seconds / 8)
        held = DEFAULT_DELTA, DEFAULT_FAILURE_PROBABILITY
        comparison = Comparison([case.setting], options, *held, ["risk"])
        comparison.run(keep_going=False)
        return Fields(comparison.report().results[0].generalization.risk)

    def _note_outcome(
        self,
        grid: list[float],
        figures: list[_Figure],
        proved_at: float | None,
        covered_at: float | None,
    ) -> None:
        notes, name = self._notes, self._parameter
        ratio, value = min(zip((figure.ratio for figure in figures), grid, strict=True))
        if not _is_monotone(figures):
            shown = ", ".join(
                f"{x.ratio:.3g} at {at:g}" for at, x in zip(grid, figures, strict=True)
            )
            notes.append(
                f"the loss is not monotone in {name}, so values on either side may fail, and there "
                f"may be other edges. As a multiple of the claim it is {shown}"
            )
        if covered_at is None and ratio < math.inf:
            notes.append(
                f"the claim is met nowhere that was tried. The least loss is {ratio:.4g} times the "
                f"claim, at {name} = {value:g}: try another range"
            )
        elif all(figure.is_met for figure in figures):
            notes.append(
                "the claim is met at every value that was tried, so the edge is outside the range"
            )
        reasons = [x.reason for x in map(self._proved, grid) if x.reason]
        if proved_at is None and reasons:
            notes.append(f"nothing was proved: {reasons[len(reasons) // 2]}")
        if covered_at is None and ratio == math.inf:
            notes.append(
                "no proof or accounting bounds the loss, so no value is known to meet the claim"
            )
        if self._failures:
            value, error = min(self._failures.items(), key=lambda each: each[0])
            notes.append(f"{name} = {value:g} cannot be audited: {str(error).rstrip('.')}")


def _figure_of(job: Job, loss: float | None, is_met: bool, reason: str | None) -> _Figure:
    if loss is None:
        return _Figure(math.inf, False, reason)
    claimed = job.claim._claimed
    return _Figure(loss / claimed if claimed else math.inf if loss else 0.0, is_met)


def _is_monotone(figures: list[_Figure]) -> bool:
    ratios = np.array([figure.ratio for figure in figures if figure.ratio < math.inf])
    return any((x[1:] >= x[:-1] * (1 - _NOISE)).all() for x in (ratios, ratios[::-1]))


def _range_of(between: Any) -> tuple[float, float]:
    if not (isinstance(between, tuple | list) and len(between) == 2):
        raise AuditError(f"between must be two numbers, as in (0.1, 10), but is {between!r}.")
    low, high = sorted(real_number("each end of the range", end) for end in between)
    if not -math.inf < low < high < math.inf:
        raise AuditError(f"the range is from {low:g} to {high:g}. Give two different, finite ends.")
    return low, high
