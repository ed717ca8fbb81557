"""Gives the release's two laws along a witness's event, from runs, a listing or two posteriors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from auditor.backends.runner import Runner
from auditor.core.events import Axis, Entry, Event, Feature, cell_codes
from auditor.core.releases import STRUCTURE_ROW
from auditor.core.rounding import GuessedRounding, Tolerance
from auditor.methods.histograms import Masses, of_numbers, of_outcomes
from auditor.posterior.density import Density
from auditor.posterior.pairing import Paired
from auditor.report.model import Fields
from auditor.search.event_data import atom_in, describe_cell, name_of
from auditor.stats.divergences import normalised

_MOST_RUNS, _MOST_NUMBERS = 20_000, 2**18
# With more outcomes than this, a score function's values say more than the likeliest outcomes do.
_FEW_OUTCOMES = 16
_LOG_RATIO = "the log likelihood ratio of the release"
_LONGEST_LABEL, _MOST_LISTED = 54, 40
_CODES, _EXACT = Tolerance(0.0, 0.25), Tolerance(1e-9, 1e-12)


class Opening:
    """An opening keeps the first runs of several series, up to the room that each one has."""

    def __init__(self, room: Sequence[int]) -> None:
        self.room = list(room)
        self._kept: list[list[np.ndarray]] = [[] for _ in room]

    def __getstate__(self) -> dict[str, object]:
        """Leave out the kept runs, since a worker needs only the room that is left."""
        return vars(self) | {"_kept": []}

    def pick(self, *series: np.ndarray) -> list[np.ndarray]:
        """Pick all runs that `add` may still have room for. The room only shrinks meanwhile."""
        return [each[..., :room].copy() for each, room in zip(series, self.room, strict=True)]

    def add(self, picked: Sequence[np.ndarray]) -> None:
        for place, each in enumerate(picked):
            kept = each[..., : self.room[place]]
            if kept.size or not self._kept[place]:
                self._kept[place].append(kept)
                self.room[place] -= kept.shape[-1]

    @property
    def series(self) -> list[np.ndarray]:
        return [np.concatenate(parts, axis=-1) for parts in self._kept]


class SampleOutputs:
    """This keeps the axes' values for the first runs in the event, and the first outside it.

    Each group is then weighed by its frequency in all runs. So a rare event is drawn in detail, its
    mass is the witness's own, and no run is made for the picture's sake.
    """

    def __init__(self, event: Event) -> None:
        self._event = event
        self._is_inside = (event.all_scores > 0) & event.is_set
        most = min(_MOST_RUNS, max(_MOST_NUMBERS // len(event.axes), 16))
        # On a outside the event and inside it, and then on b.
        self._groups = Opening([most, most * event.is_set] * 2)

    def pick(self, releases: Sequence[np.ndarray], cells: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Pick all runs that `add` may still have room for. Both arguments are by dataset."""
        picked = []
        for group, room in enumerate(self._groups.room):
            side, is_inside = divmod(group, 2)
            numbers = np.zeros((len(self._event.axes), 0))
            if room:
                runs = np.flatnonzero((self._is_inside == is_inside).take(cells[side]))[:room]
                own = releases[side][:, runs]
                if runs.size:
                    numbers = np.array([axis.statistic(own) for axis in self._event.axes])
            picked.append(numbers)
        return picked

    def add(self, picked: Sequence[np.ndarray]) -> None:
        self._groups.add(picked)

    def distributions(self, runner: Runner, tallies: Sequence[np.ndarray]) -> Fields | None:
        """Make the plot data, given the tallies of the event's cells on each dataset."""
        kept = self._groups.series
        sizes = [group.shape[1] for group in kept]
        if not (any(sizes[:2]) and any(sizes[2:])):
            return None
        shares = [
            tally[self._is_inside == is_inside].sum() / tally.sum()
            for tally in tallies
            for is_inside in (False, True)
        ]
        groups = np.repeat(np.arange(4), sizes)
        weights = (shares / np.maximum(sizes, 1))[groups]
        masses = Masses(weights * (groups < 2), weights * (groups >= 2), groups % 2 == 1)
        return Fields(source="counted", **self._of_numbers(runner, np.hstack(kept), masses))

    def _of_numbers(self, runner: Runner, numbers: np.ndarray, masses: Masses) -> Fields:
        event, (axis, *others) = self._event, self._event.axes
        if not (others or _is_nominal(axis)):
            cuts = axis.edges if event.is_set else np.zeros(0)
            return _along(runner, axis, numbers[0], masses, cuts=cuts)
        axes = event.axes
        if not others:  # The event's own bins may hold several structures each.
            codes = np.unique(numbers[0])
            axes = (Axis.around(axis.statistic, _CODES, codes, codes),)
        cells = np.array([_on_row(each, k).bins(numbers) for k, each in enumerate(axes)])
        first, masses = masses.grouped(np.unique(cell_codes(cells), return_inverse=True)[1])
        scores = None
        if not event.is_set:
            by_row = tuple(_on_row(each, k) for k, each in enumerate(event.axes))
            scores = event.all_scores[replace(event, axes=by_row).cell_of(numbers[:, first])]
        return _by_outcome(runner, axes, cells.T[first], masses, scores)


def of_listing(
    runner: Runner, axes: Sequence[Axis], cells: np.ndarray, masses: Masses, *, is_set: bool
) -> Fields:
    """Make the plot data from every outcome, each of which is a row of bins."""
    is_possible = masses.a + masses.b > 0
    cells, masses = cells[is_possible], masses.take(is_possible)
    if len(axes) == 1 and not _is_nominal(axes[0]):
        values = np.array([_value_in(axes[0], number) for number in cells[:, 0].tolist()])
        found = _along(runner, axes[0], values, masses, is_listed=True)
    else:
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = None if is_set else np.log(masses.a) - np.log(masses.b)
        found = _by_outcome(runner, axes, cells, masses, scores)
    return Fields(source="computed", **found)


def _value_in(axis: Axis, number: int) -> float:
    """Return a bin's value. Among vast numbers, its edges may round to its neighbours'."""
    atom = atom_in(axis, number)
    return float(axis.edges[min(number, axis.edges.size) - 1]) if atom is None else atom


def _is_nominal(axis: Axis) -> bool:
    """Say whether the axis's numbers only stand for structures, or for true and false."""
    statistic = axis.statistic
    is_fact = isinstance(statistic, Feature) and statistic.reading == "fact"
    return is_fact or statistic == Entry(STRUCTURE_ROW)


def _on_row(axis: Axis, row: int) -> Axis:
    return replace(axis, statistic=Entry(row))


def _along(
    runner: Runner,
    axis: Axis,
    values: np.ndarray,
    masses: Masses,
    *,
    cuts: np.ndarray | None = None,
    is_listed: bool = False,
) -> Fields:
    name = name_of(axis.statistic, runner.widest_structure)
    tolerance = GuessedRounding(runner.float_spacing, 0.0).of(values)
    return of_numbers(name, values, masses, tolerance, cuts=cuts, is_listed=is_listed)


def _by_outcome(
    runner: Runner,
    axes: Sequence[Axis],
    cells: np.ndarray,
    masses: Masses,
    scores: np.ndarray | None,
) -> Fields:
    if scores is not None and len(cells) > _FEW_OUTCOMES:
        return of_numbers(_LOG_RATIO, scores, masses, Tolerance(1e-9, 1e-9), is_listed=True)
    return of_outcomes(masses, lambda k: _label(runner, axes, cells[k]))


def _label(runner: Runner, axes: Sequence[Axis], cell: np.ndarray) -> str:
    """Name an outcome, briefly if its full conditions would be cut short."""
    text = describe_cell(axes, cell, runner)
    if len(text) <= _LONGEST_LABEL or len(axes) < 3 or any(map(_is_nominal, axes)):
        return text
    first, last = (name_of(axis.statistic, runner.widest_structure) for axis in (axes[0], axes[-1]))
    parts = list(map(_in_brief, axes[:_MOST_LISTED], cell.tolist()))
    return f"{first} … {last}: ({', '.join(parts + ['…'] * (len(axes) > _MOST_LISTED))})"


def _in_brief(axis: Axis, number: int) -> str:
    if (atom := atom_in(axis, number)) is not None:
        return f"{atom:.4g}".replace("nan", "NaN")
    # An edge lies a rounding error away from the value that it stands for.
    ends = [f"{round(edge, 9) + 0.0:.3g}" for edge in axis.edges[max(number - 2, 0) : number]]
    if len(ends) == 1:
        return f"{'≤' if number == 1 else '>'}{ends[0]}"
    return " to ".join(ends) or "any"


def of_posteriors(both: Paired, event: Mapping[str, Any]) -> Fields | None:
    """Make the plot data for a witness's event, with `both` in the witness's direction."""
    kinds = [axis["kind"] for axis in event["axes"]]
    if kinds == ["quadratic"]:
        found = _by_fitted_score(both, event)
    elif both.laws is None:
        return None
    else:
        found = _by_latent(both, event)
    are_draws = next(filter(None, both.nodes)).are_draws
    return Fields(source="chains" if are_draws else "computed", **found)


def _by_latent(both: Paired, event: Mapping[str, Any]) -> Fields:
    """Plot the released latent that moves most, or the log ratio if no one of them decides."""
    assert both.laws is not None
    density = both.runner.density(both.example.a)
    log_p, log_q = (normalised(side[0]) for side in both.laws.flat)
    is_live = np.fmax(log_p, log_q) > -np.inf
    log_p, log_q = log_p[is_live], log_q[is_live]
    values = both.laws.values[0].reshape(is_live.size, -1)[is_live]
    ratios, edges = log_p - log_q, [edge for axis in event["axes"] for edge in axis["edges"]]
    inside = ratios > edges[0] if edges else np.zeros(ratios.size, bool)
    masses = Masses(np.exp(log_p), np.exp(log_q), inside)
    if event["axes"] and density.revealed.sum() > 1:
        name = "the log ratio of the two posterior densities"
        return of_numbers(name, ratios, masses, _EXACT, cuts=np.array(edges))
    place = _most_moved(values, masses, density.revealed)
    site, index = _site_of(density, place)
    found = of_numbers(f"{site}{list(index) or ''}", values[:, place], masses, _EXACT)
    if "near" in event and found.bins:
        found["point"] = float(np.array(event["near"][site], float)[index])
    return found


def _most_moved(values: np.ndarray, masses: Masses, is_revealed: np.ndarray) -> int:
    """Choose the released latent whose mean moves most, in units of its spread."""
    values, pooled = np.nan_to_num(values).clip(-1e100, 1e100), (masses.a + masses.b) / 2
    spreads = np.sqrt(pooled @ (values - pooled @ values) ** 2) + 1e-300
    return int(np.where(is_revealed, np.abs((masses.a - masses.b) @ values) / spreads, -1).argmax())


def _site_of(density: Density, place: int) -> tuple[str, tuple[int, ...]]:
    model = density.model
    latents = [*model.continuous, *model.discrete]
    return [(each.name, index) for each in latents for index in np.ndindex(each.shape)][place]


def _by_fitted_score(both: Paired, event: Mapping[str, Any]) -> Fields:
    """Plot the event's score, or the release if that is one number."""
    score, sides = both.partition(0).score, both.sides(0)
    assert score is not None
    on_a, on_b = (np.exp(normalised(side.log_mass.ravel())) for side in sides)
    scores = np.concatenate([score(side.releases).ravel() for side in sides])
    cells = [] if "scores" in event else [cell for (cell,) in event["cells"]]
    inside = np.isin(1 + np.searchsorted(event["axes"][0]["edges"], scores), cells)
    masses = Masses(np.append(on_a, 0 * on_b), np.append(0 * on_a, on_b), inside)
    if any(side.releases.shape[-1] != 1 for side in sides):
        return of_numbers("a fitted score of the release", scores, masses, _EXACT)
    values = np.concatenate([side.releases.ravel() for side in sides])
    name = both.runner.model(both.example.a).structure.label(1)
    return of_numbers(name, values, masses, _EXACT)
