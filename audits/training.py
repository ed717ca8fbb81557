"""Audits training runs whose loss is known, and every bundled learner with its broken twins.

Run `python -m auditor.audits.training`. Its figures are in docs/benchmark.md.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import click
import dp_accounting
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from dp_accounting.pld.privacy_loss_distribution import from_mixture_gaussian_mechanism
from jax import Array
from numpyro.contrib.control_flow import scan
from scipy import stats

from auditor import ApproxDP, Ball, Records, mechanism
from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table
from auditor.models.learners.classification import clipped
from auditor.spec.loading import load

_LEARNERS = "auditor.models.learners"


def _accounted(rate: float, sigma: float, steps: int, delta: float = 1e-5) -> ApproxDP:
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    return ApproxDP(
        dp_accounting.pld.PLDAccountant().compose(step, steps).get_epsilon(delta), delta
    )


@mechanism(claim=_accounted, data=lambda weights=10: Records(Ball(1, weights), 10, "add_remove"))
def linear_loss(
    data: Array,
    rate: float = 0.1,
    sigma: float = 1.0,
    steps: int = 50,
    every_step: bool = True,
    radius: float | None = None,
) -> Array:
    """DP-SGD in which each record is its own gradient. With a radius, each step is projected."""

    def step(weights: Array, _: None) -> tuple[Array, Array]:
        batch = jnp.ones(len(data))
        if rate < 1:
            batch = numpyro.sample("batch", dist.Bernoulli(rate).expand(batch.shape))
        weights -= 0.1 * numpyro.sample("gradient", dist.Normal(batch @ data, sigma))
        weights = weights if radius is None else clipped(weights, radius)
        return weights, weights

    final, iterates = scan(step, jnp.zeros(data.shape[1]), None, length=steps)
    return iterates if every_step else final


def final_epsilon(rate: float, sigma: float, steps: int, delta: float = 1e-5) -> float:
    """The true ε of `linear_loss`'s final weights, without a projection.

    Along its own direction, a unit record adds Binomial(steps, rate) to N(0, σ²·steps). The other
    records only add independent noise, so the worst pair has none.
    """
    counts = np.arange(steps + 1)
    chances = stats.binom.pmf(counts, steps, rate)
    is_possible = chances > 0
    return from_mixture_gaussian_mechanism(
        sigma * math.sqrt(steps),
        counts[is_possible].tolist(),
        chances[is_possible].tolist(),
        value_discretization_interval=1e-2,
    ).get_epsilon_for_delta(delta)


def _true_epsilon(result: dict[str, Any]) -> float | None:
    """Return the true loss of one setting, or None if its steps are projected."""
    params = result["params"]
    if params["radius"] is not None:
        return None
    if params["every_step"] or params["rate"] == 1:
        return result["claimed"]
    return final_epsilon(params["rate"], params["sigma"], params["steps"], result["claim"]["delta"])


_FINAL = "every_step=False"
_SETTINGS = {
    "full batch, 100 weights, final": f"rate=1 sigma=7 weights=100 {_FINAL}",
    "q = 0.1, σ = 1, 50 steps": "",
    "the same, final": _FINAL,
    "the same, 100 weights": "weights=100",
    "the same, δ = 1e-10": "delta=1e-10",
    "the same, projected on a ball": "radius=1",
    "q = 0.5, σ = 40, 10 steps": "rate=0.5 sigma=40 steps=10",
    "q = 0.01, σ = 1, 1,000 steps": "rate=0.01 steps=1000 weights=2",
}


def _cold(arguments: str) -> tuple[dict[str, Any], list[str]]:
    with tempfile.TemporaryDirectory() as os.environ["JAX_COMPILATION_CACHE_DIR"]:
        (result,), seconds, megabytes, _ = run_check(
            arguments + sized("", " --samples 1000"), proves=False
        )
    work = f"{result['samples']:,}", f"{seconds:.0f}", f"{megabytes:.0f}"
    return result, [result["verdict"], result["method"], *work]


def _known_rows() -> Iterator[list[str]]:
    for name, settings in sized(
        _SETTINGS, {"full batch, 2 steps": "rate=1 steps=2 weights=1"}
    ).items():
        options = "".join(f" --set {each}" for each in settings.split())
        result, rest = _cold(f"auditor.audits.training::linear_loss{options}")
        claimed, truth, lower = result["claimed"], _true_epsilon(result), result["lower"]
        known = "" if truth is None else f"{truth:.3f}"
        share = f"{lower / truth:.1%}" if truth else f"≥ {lower / claimed:.1%}"
        yield [name, f"{claimed:.3f}", known, f"{lower:.3f}", share, *rest]


def _learner_rows() -> Iterator[list[str]]:
    for found in load(sized(_LEARNERS, f"{_LEARNERS}.halfspace_net")):
        module = found.function.__module__
        result, rest = _cold(f"{module}::{found.name}")
        kind = module.rpartition(".")[2]
        bug = found.name if ".broken." in module else ""
        yield [kind, bug, f"{result['claimed']:g}", f"{float(result['lower']):.3f}", *rest]


_COMPARED = (
    "output_perturbation",
    "objective_perturbation",
    "dp_sgd",
    "noisy_sgd",
    "halfspace_sgd",
    "halfspace_net",
    "langevin",
    "private_vi",
)


def _compared_rows() -> Iterator[list[str]]:
    for name in sized(_COMPARED, ("halfspace_net",)):
        options = sized("", " --samples 1000 --only on_average_kl --only pure_dp")
        with tempfile.TemporaryDirectory() as os.environ["JAX_COMPILATION_CACHE_DIR"]:
            measured = run_check(f"{_LEARNERS}.{name}{options}", action="compare")
        variants = measured.results[0]["variants"]
        low, high = (variants["on_average_kl"].get(side) for side in ("lower", "upper"))
        limits = [f"{float(x):.3g}" if x else "" for x in (low, high, low and high and high / low)]
        yield [name, *limits, f"{measured.cpu_seconds:.0f}"]


@click.command()
@quick_option
def main() -> None:
    """Audit DP-SGD against its accountant, and the bundled learners."""
    shared = ("verdict", "method", "runs", "s", "MB")
    known = ("DP-SGD on a linear loss", "accountant", "true", "lower", "share", *shared)
    print_table(known, _known_rows())
    print_table(("learner", "bug", "claimed", "lower", *shared), _learner_rows())
    print_table(("learner", "on-average KL ≥", "≤", "ratio", "CPU s"), _compared_rows())


if __name__ == "__main__":
    main()
