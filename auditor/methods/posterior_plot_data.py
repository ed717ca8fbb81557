"""Two posteriors along one number, for a witness's picture."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from auditor.core.rounding import Tolerance
from auditor.methods.histograms import Masses, of_numbers
from auditor.posterior.density import Density
from auditor.posterior.laws import normalised
from auditor.posterior.pairing import Paired
from auditor.report.model import Fields

_EXACT = Tolerance(1e-9, 1e-12)


def of_posteriors(both: Paired, event: Mapping[str, Any]) -> Fields | None:
    """`event` is the witness's, as plain data, and `both` is in its direction."""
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
    """Along the released latent that moves most; or, if no one of them decides, the log ratio."""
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
    """By the change of the mean, in units of the spread."""
    values, pooled = np.nan_to_num(values).clip(-1e100, 1e100), (masses.a + masses.b) / 2
    spreads = np.sqrt(pooled @ (values - pooled @ values) ** 2) + 1e-300
    return int(np.where(is_revealed, np.abs((masses.a - masses.b) @ values) / spreads, -1).argmax())


def _site_of(density: Density, place: int) -> tuple[str, tuple[int, ...]]:
    model = density.model
    latents = [*model.continuous, *model.discrete]
    return [(each.name, index) for each in latents for index in np.ndindex(each.shape)][place]


def _by_fitted_score(both: Paired, event: Mapping[str, Any]) -> Fields:
    """Along the event's score, or along the release if that is one number."""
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
    name = both.runner.model(both.example.a).form.label(1)
    return of_numbers(name, values, masses, _EXACT)
