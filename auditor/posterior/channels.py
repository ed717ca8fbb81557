"""Defines a second stage between a posterior and its release, whose law needs no more chains."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from auditor.core.releases import Structure
from auditor.posterior.nodes import NodeMasses
from auditor.spec.claims import Claim
from auditor.stats.intervals import Bounds

_RARE_OUTPUTS = "the release's rarest outputs were not examined, and their loss may be higher"


class Channel(ABC):
    """A channel makes the release from draws of a model's `release`, and reads no data."""

    structure: Structure
    template: Any
    # This names the release in a witness.
    name: str
    notes: tuple[str, ...] = ()
    # The release is made from this many independent draws of the posterior.
    draws = 1
    # Simulating one release takes about this many operations.
    cost: int
    # The quick bounds take about this many operations for a dataset, and this many for each pair.
    dataset_work = pair_work = 0

    def notes_for(self, claim: Claim) -> tuple[str, ...]:
        return self.notes + (() if claim._is_mean else (_RARE_OUTPUTS,))

    @abstractmethod
    def detectable_loss(self, claim: Claim, repeats: int, *, is_careful: bool) -> float:
        """Return the largest loss that the bound on one pair could show."""

    @abstractmethod
    def loss(
        self,
        laws: NodeMasses,
        inputs: np.ndarray,
        claim: Claim,
        repeats: int,
        error_rate: float | None,
        rng: np.random.Generator,
    ) -> Bounds:
        """Bound the loss of `repeats` releases, for pairs that share their nodes.

        `inputs` are the channel's at the nodes, by (replicate, node, entry). With no error rate,
        the limits leave out the sampling error, and hold on average.
        """

    @abstractmethod
    def simulated(
        self, inputs: np.ndarray, log_mass: np.ndarray, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw releases by (draw, entry), from one posterior's weighted nodes."""
