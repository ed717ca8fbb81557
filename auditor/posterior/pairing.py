"""Brings the posteriors of two datasets together, and measures the distance of their releases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from auditor.posterior import divergences
from auditor.posterior.chains import bridged
from auditor.posterior.divergences import Partition, Side
from auditor.posterior.nodes import Laws, Nodes, log_ratios, pooled
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim
from auditor.spec.datasets import Pair, take
from auditor.stats.intervals import Bounds

# Past this error in the direct bridge, each normaliser gets a bridge of its own too.
_GOOD_BRIDGE = 0.05


class Paired(NamedTuple):
    """Pairs of one shape. Each array has a row for each."""

    runner: PosteriorRunner
    stacks: Pair
    # Each side's own nodes; b's are missing if it was reweighted from a's.
    nodes: tuple[Nodes | None, Nodes | None]
    # None if the two sides have different latents.
    laws: Laws | None

    @property
    def example(self) -> Pair:
        return self.stacks.take((0, ...))

    @property
    def reveals_all(self) -> bool:
        return self.laws is not None and bool(self.runner.density(self.example.a).revealed.all())

    @property
    def is_whole(self) -> bool:
        return self.laws is not None and self.runner.density(self.example.a).is_whole

    def reversed(self) -> "Paired":
        laws = self.laws and self.laws.reversed()
        return Paired(self.runner, self.stacks.reversed(), self.nodes[::-1], laws)

    def sides(self, row: int) -> list[Side]:
        """The releases on a and on b: at the same nodes if possible, where their noise cancels."""
        densities = [self.runner.density(dataset) for dataset in self.example]
        found = []
        for side, (density, stack, nodes) in enumerate(
            zip(densities, self.stacks, self.nodes, strict=True)
        ):
            if self.laws:
                values, log_mass = self.laws.values[row], np.asarray(self.laws[side])[row]
            else:
                assert nodes is not None
                values = nodes.values[row]
                log_mass = nodes.log_mass[row].reshape(nodes.replicates, -1)
            releases = density.releases(values.reshape(1, -1, density.width), take(stack, [row]))
            found.append(Side(releases.reshape(*log_mass.shape, -1), log_mass))
        return found

    def partition(self, row: int) -> Partition:
        are_draws = next(filter(None, self.nodes)).are_draws
        return divergences.by_release(*self.sides(row), are_draws=are_draws)

    def on_cells(
        self, claim: Claim, error_rate: float | None, fitted: Sequence[Partition] = ()
    ) -> Bounds:
        """`fitted` is each row's `partition`, if the caller has them already."""
        draws, rows = self.runner.setting.draws, range(len(next(filter(None, self.nodes)).accounts))
        partitions = fitted or map(self.partition, rows)
        bounds = Bounds.of_each(
            divergences.on_cells(x, claim, draws, error_rate) for x in partitions
        )
        return divergences.widened(bounds, self.laws, draws, error_rate) if self.laws else bounds


def paired(
    runner: PosteriorRunner, stacks: Pair, on_a: Nodes, on_b: Nodes, rng: np.random.Generator
) -> Paired:
    """From each side's own nodes."""
    result = Paired(runner, stacks, (on_a, on_b), None)
    if not runner.shares_values(result.example):
        return result
    integrators = [runner.integrator(dataset) for dataset in result.example]
    ratios = (
        log_ratios(on_a, integrators[1].density, stacks.b),
        -log_ratios(on_b, integrators[0].density, stacks.a),
    )
    with np.errstate(invalid="ignore"):
        offsets = on_a.log_normaliser - on_b.log_normaliser
    errors = np.zeros(offsets.size)
    # A grid gives its own normaliser, and chains need a bridge.
    for row in range(offsets.size) if on_a.are_draws else ():
        chains = on_a.replicates // 2
        choices = [(0.0, math.inf)]
        if not integrators[0].density.keeps_discrete:
            choices = [bridged(*(side[row].reshape(chains, -1) for side in ratios))]
        if choices[0][1] > _GOOD_BRIDGE:
            (a, error_a), (b, error_b) = (
                each.normaliser(
                    each.density.targets(take(stack, [row])), nodes.take(np.array([row])), rng
                )
                for each, stack, nodes in zip(integrators, stacks, (on_a, on_b), strict=True)
            )
            choices.append((a - b, math.hypot(error_a, error_b)))
        offsets[row], errors[row] = min(choices, key=lambda choice: choice[1])
    return result._replace(laws=pooled(on_a, on_b, ratios, offsets, errors))
