"""Pairs the posteriors of two datasets, so that their releases can be compared."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from auditor.posterior import divergences
from auditor.posterior.chains import bridge_log_ratio
from auditor.posterior.divergences import Partition, WeightedReleases
from auditor.posterior.nodes import NodeMasses, Nodes, log_ratios, pooled
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim
from auditor.spec.datasets import Pair, take
from auditor.stats.intervals import Bounds

# If the bridge from a to b has a larger error than this, each normaliser is also estimated alone.
_GOOD_BRIDGE = 0.05


class Paired(NamedTuple):
    """These are the posteriors of pairs of datasets of one shape, with a row for each pair."""

    runner: PosteriorRunner
    stacks: Pair
    # A side has no nodes of its own if it was reweighted from the other's.
    nodes: tuple[Nodes | None, Nodes | None]
    # There are no shared nodes if the two sides differ in their latents or what they release.
    laws: NodeMasses | None

    @property
    def example(self) -> Pair:
        return self.stacks.take((0, ...))

    @property
    def reveals_all(self) -> bool:
        return self.laws is not None and bool(self.runner.density(self.example.a).revealed.all())

    @property
    def is_one_to_one(self) -> bool:
        return self.laws is not None and self.runner.density(self.example.a).is_one_to_one

    def reversed(self) -> "Paired":
        laws = self.laws and self.laws.reversed()
        return Paired(self.runner, self.stacks.reversed(), self.nodes[::-1], laws)

    def sides(self, row: int) -> list[WeightedReleases]:
        """Return the releases on a and on b, at shared nodes if possible so that noise cancels."""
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
            found.append(WeightedReleases(releases.reshape(*log_mass.shape, -1), log_mass))
        return found

    def partition(self, row: int) -> Partition:
        are_draws = next(filter(None, self.nodes)).are_draws
        return divergences.by_release(*self.sides(row), are_draws=are_draws)

    def on_cells(
        self, claim: Claim, error_rate: float | None, fitted: Sequence[Partition] = ()
    ) -> Bounds:
        """Bound each pair's loss through its `partition`, which the caller may give as `fitted`."""
        draws, rows = self.runner.setting.draws, range(len(next(filter(None, self.nodes)).reports))
        partitions = fitted or map(self.partition, rows)
        bounds = Bounds.of_each(
            divergences.on_cells(x, claim, draws, error_rate) for x in partitions
        )
        return divergences.widened(bounds, self.laws, draws, error_rate) if self.laws else bounds


def paired(
    runner: PosteriorRunner, stacks: Pair, on_a: Nodes, on_b: Nodes, rng: np.random.Generator
) -> Paired:
    """Pool the two sides' nodes if they are comparable, using the ratio of their normalisers."""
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
    if not on_a.are_draws:  # A grid gives its own normaliser, and only chains need a bridge.
        return result._replace(laws=pooled(on_a, on_b, ratios, offsets, errors))
    for row in range(offsets.size):
        chains = on_a.replicates // 2
        choices = [(0.0, math.inf)]
        if not integrators[0].density.keeps_discrete:
            choices = [bridge_log_ratio(*(side[row].reshape(chains, -1) for side in ratios))]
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
