"""Pairs the posteriors of two datasets, so that their releases can be compared."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from auditor.errors import Inconclusive
from auditor.posterior import divergences, paths
from auditor.posterior.chains import bridge_log_ratio
from auditor.posterior.channels import Channel
from auditor.posterior.critics import by_cells, by_critic, fitted_scores
from auditor.posterior.density import Density
from auditor.posterior.divergences import Partition, WeightedReleases
from auditor.posterior.nodes import NodeMasses, Nodes, log_ratios, pooled
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, KLPrivacy
from auditor.spec.datasets import Dataset, Pair, take
from auditor.stats.intervals import Bounds

# If the bridge from a to b has a larger error than this, each normaliser is also estimated alone.
_GOOD_BRIDGE = 0.05
_GOOD_PATH = 0.6
# This share of a's own draws is kept when its tail is replaced.
_BULK = 0.8

HIDDEN = (
    "the release does not determine every latent that the data bear on, or it reads the data, so "
    "the lower bound and the estimate may be low. Any upper bound is that of all the latents"
)
UNLIKE = "its latents, or the function of them that it releases, differ between the two datasets"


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
        """Return the releases on a and on b, at shared nodes if possible so that noise cancels.

        With a channel these are its inputs, on which no bound may rest.
        """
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

    @property
    def channel(self) -> Channel | None:
        return self.runner.channel(self.example.a)

    def loss(self, claim: Claim, error_rate: float | None, rng: np.random.Generator) -> Bounds:
        """Bound each pair's loss by the tightest way that its release allows."""
        density, draws = self.runner.density(self.example.a), self.runner.setting.draws
        if self.laws is None and self.channel:
            raise Inconclusive(UNLIKE)
        if self.laws is None or density.model.release.reads_data:
            return self.on_cells(claim, error_rate)
        has_critic = self.laws.are_draws and isinstance(claim, KLPrivacy)
        if density.is_one_to_one or self.channel or has_critic:
            return release_loss(
                self.laws, density, self.channel, self.stacks.a, claim, draws, error_rate, rng
            )
        found = self.on_cells(claim, error_rate)
        if not claim._is_mean:
            return found
        return found._replace(upper=divergences.on_nodes(self.laws, claim, draws, error_rate).upper)

    def with_tail(self, rarity: float, rng: np.random.Generator) -> "Paired":
        """Replace one pair's draws of a high log ratio by ones that reach this chance on a."""
        density, on_a, laws = self.runner.density(self.example.a), self.nodes[0], self.laws
        ends = paths.ends_of(density, self.runner.density(self.example.b), self.stacks)
        if not (ends and on_a and laws and laws.are_draws):
            return self
        if (np.isneginf(laws.log_q) & np.isfinite(laws.log_p)).any():
            return self  # Draws that b rules out show more than any tail.
        tail = paths.beyond(ends, on_a.particles, rarity, rng)
        values = density.constrained(tail.free.reshape(1, -1, density.dimension), self.stacks.a)[0]
        cut = np.quantile(tail.ratio[..., : on_a.runs // on_a.replicates], _BULK)
        with np.errstate(invalid="ignore"):
            is_bulk = laws.log_p - laws.log_q + laws.offset <= cut
        log_mass = np.where(tail.ratio > cut, tail.log_mass - np.log(on_a.replicates), -np.inf)
        log_q = np.where(tail.ratio < 1e100, log_mass - tail.ratio + laws.offset, log_mass)
        joined = laws._replace(
            log_p=np.concatenate([np.where(is_bulk, laws.log_p, -np.inf), log_mass], axis=2),
            log_q=np.concatenate([np.where(is_bulk, laws.log_q, -np.inf), log_q], axis=2),
            values=np.concatenate([laws.values, values.reshape(*log_q.shape, -1)], axis=2),
            has_tail=True,
        )
        return self._replace(laws=joined) if np.isfinite(tail.log_mass).all() else self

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


def release_loss(
    laws: NodeMasses,
    density: Density,
    channel: Channel | None,
    stack: Dataset,
    claim: Claim,
    draws: int,
    error_rate: float | None,
    rng: np.random.Generator,
) -> Bounds:
    """Bound each pair's loss from its shared nodes, for a release that reads no data.

    Guarantee: asymptotic. By the data-processing inequality, the loss of all the latents is an
    upper limit. Without a channel, a release that hides something is bounded only in KL, and
    any other loss is just estimated.
    """
    if density.is_one_to_one:
        return divergences.on_nodes(laws, claim, draws, error_rate)
    found = []
    for rows in laws.sharing_nodes():
        own = laws.take(rows)
        values = own.values[0].reshape(1, -1, density.width)
        entries = density.releases(values, take(stack, [0])).reshape(*own.log_p.shape[1:], -1)
        if channel:
            found.append(np.array(channel.loss(own, entries, claim, draws, error_rate, rng)))
            continue
        scores = fitted_scores(entries, own.log_p, own.log_q)
        if not isinstance(claim, KLPrivacy):
            estimate = by_cells(own.log_p, own.log_q, scores, claim, draws)
            found.append(np.array([0 * estimate, estimate, np.full(estimate.size, np.inf)]))
            continue
        low, error = by_critic(own.log_p, own.log_q, scores)
        width = error * own.standard_errors(error_rate) if error_rate else 0.0
        found.append(draws * np.array([low - width, low, np.full(low.size, np.inf)]))
    repeats = draws * (channel.draws if channel else 1)
    bounds = divergences.widened(Bounds(*np.hstack(found)), laws, repeats, error_rate)
    if not isinstance(claim, KLPrivacy):
        return bounds
    whole = divergences.on_nodes(laws, claim, repeats, error_rate)
    return bounds._replace(upper=np.fmin(bounds.upper, whole.upper))


def carried(
    runner: PosteriorRunner, stacks: Pair, on_a: Nodes, rng: np.random.Generator
) -> tuple[np.ndarray, Paired] | None:
    """Carry a's draws to b, which is quicker than new chains, and give the rows that arrived."""
    example = stacks.take((0, ...))
    a, b = map(runner.density, example)
    ends = paths.ends_of(a, b, stacks) if runner.shares_values(example) else None
    if not (ends and on_a.are_draws):
        return None
    arrival = paths.between(ends, on_a.particles, rng)
    if not (rows := np.flatnonzero(arrival.error < _GOOD_PATH)).size:
        return None
    stacks, on_a = stacks.take(rows), on_a.take(rows)
    values = b.constrained(arrival.free[rows].reshape(rows.size, -1, b.dimension), stacks.b)[0]
    on_b = on_a._replace(values=values, log_mass=np.zeros(values.shape[:2]))
    ratios = log_ratios(on_a, b, stacks.b), arrival.ratio[rows].reshape(rows.size, -1)
    laws = pooled(on_a, on_b, ratios, arrival.offset[rows], arrival.error[rows])
    return rows, Paired(runner, stacks, (on_a, None), laws)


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
