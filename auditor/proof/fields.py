"""Writes a proof into a result's `accounting` field."""

import math
from collections import defaultdict

import numpy as np

from auditor.proof.charges import Cost
from auditor.proof.prover import Proof
from auditor.proof.steps import Law
from auditor.report.model import PROVED, Fields
from auditor.spec.claims import Claim

_NAMES = {Law.NORMAL: "Normal", Law.LAPLACE: "Laplace", Law.GEOMETRIC: "TwoSidedGeometric"}


def with_proof(replayed: Fields, proof: Proof, claim: Claim) -> Fields:
    """Add a proof to what replay found. A claim that was verified keeps its exact loss."""
    if replayed.status == PROVED:
        return replayed
    if not proof.shows(claim):
        bound = {"proved_loss": proof.loss, "assumptions": list(proof.assumptions)}
        return Fields(replayed, **({"proof_reason": proof.reason} if proof.loss is None else bound))
    return Fields(
        status=PROVED,
        loss=proof.loss,
        scope="domain",
        reason=None,
        pair=None,
        steps=_listed(proof.costs),
        pairs=0,
        assumptions=list(proof.assumptions),
    )


def _listed(costs: list[Cost]) -> list[Fields]:
    """Give each line one entry, with the figures of its dearest step. The dearest comes first."""
    by_line: dict[tuple[str | None, str], list[Cost]] = defaultdict(list)
    for cost in costs:
        by_line[cost.step.site.location, cost.step.site.label.partition("#")[0]].append(cost)
    lines = sorted(by_line.items(), key=lambda each: -sum(x.times * x.size for x in each[1]))
    return [_entry(*place, own) for place, own in lines]


def _entry(location: str | None, name: str, costs: list[Cost]) -> Fields:
    top = max(costs, key=lambda cost: cost.size)
    step, (file, _, line) = top.step, (location or "").rpartition(":")
    scale = step.scale and float(np.min(step.scale.box.low)) / (step.rate or 1)
    law = step.site.family.distribution.__name__.removesuffix("Probs").removesuffix("Logits")
    return Fields(
        name=name,
        file=file if line.isdigit() else location,
        line=int(line) if line.isdigit() else None,
        distribution=_NAMES.get(step.law, law),
        scale=scale,
        sensitivity=_rounded(top.size * (scale or 1)),
        count=sum(cost.times for cost in costs),
        sampling_rate=top.rate,
    )


def _rounded(bound: float) -> float:
    """Drop the digits that outward rounding added."""
    return float(f"{bound:.9g}") if math.isfinite(bound) else bound
