"""Measures a posterior's stored event again, with no search that could be luckier."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.job import Finding, Job
from auditor.methods.posterior_pair import Confirmation
from auditor.posterior.extremes import Peak
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.surrogates import Guess
from auditor.posterior.witnesses import values_at
from auditor.spec.claims import PureDP
from auditor.spec.datasets import Pair


class Recheck(Confirmation):
    """Guarantee: that of `Confirmation`, whose bounds hold at any point and in either direction."""

    def __init__(self, job: Job, pair: Pair, errors: ErrorBudget) -> None:
        nowhere = Gaussians.standard(1, 0)
        super().__init__(job, Guess(0.0, pair, (nowhere, nowhere)), errors, None, is_needed=True)

    def measure(self, event: Mapping[str, Any]) -> Finding | None:
        """Give None if the event is a fitted one, or means nothing for this model."""
        runner, (a, b) = self._runner, self._pair
        if runner.model(a).form != runner.model(b).form:
            return None
        if not (runner.shares_values(self._pair) and self._density.is_whole):
            return None
        if "near" in event and isinstance(self._job.claim, PureDP):
            self._at_points(event)
        elif [axis["kind"] for axis in event.get("axes", ())] == ["log_ratio"] and (
            both := self._integrated()
        ):
            self._by_nodes(both)
        return self.best

    def _at_points(self, event: Mapping[str, Any]) -> None:
        highest = self._peak(event["near"], self._pair, self._stacks)
        if highest and "or_near" in event:
            if lowest := self._peak(
                event["or_near"], self._pair.reversed(), self._stacks.reversed()
            ):
                self._by_ends([highest, lowest])
        elif highest and (both := self._integrated()):
            self._by_peak(both, highest)

    def _peak(self, point: dict[str, Any], pair: Pair, stacks: Pair) -> Peak | None:
        """The certified log ratio there, if the point is inside both supports."""
        values = values_at(self._density, point)
        if values is None:
            return None
        a, b = zip(map(self._runner.density, pair), stacks, strict=True)
        on_a, on_b = (
            density.at_values(values[None, None], stack).item() for density, stack in (a, b)
        )
        peak = Peak(np.array([on_a - on_b]), values[None], values[None], np.zeros(1, bool))
        peak.ratio[0] -= self._rounding(peak) / 2
        return peak if np.isfinite(peak.ratio[0]) else None
