"""Sets `check_scores` beside jax_privacy's auditor, on the same scores and at the same confidence.

Run `python -m auditor.audits.scores`. Its figures are in docs/benchmark.md.
"""

import math
from collections.abc import Callable, Iterator

import click
import numpy as np
from jax_privacy.auditing import CanaryScoreAuditor

from auditor import ApproxDP, check_scores
from auditor.audits.effort import quick_option, sized
from auditor.audits.tables import print_table

DELTA, CONFIDENCE = 1e-5, 0.95
Draw = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def _gaussian(mu: float) -> tuple[Draw, float]:
    truth = ApproxDP(0, DELTA)._of_gaussian(mu)
    return lambda rng, is_member: rng.normal(mu * is_member), truth


# Each law of scores comes with its true ε. The sampled one's is by dp-accounting.
_LAWS: dict[str, tuple[Draw, float]] = {
    "Gaussian, μ = 1": _gaussian(1),
    "Gaussian, μ = 3": _gaussian(3),
    "Laplace": (lambda rng, x: rng.laplace(1.0 * x), 1.0),
    "randomized response": (lambda rng, x: 1.0 * (x ^ (rng.random(x.size) < 0.25)), math.log(3)),
    "μ = 3, sampled at 0.1": (
        lambda rng, x: rng.normal(3.0 * x * (rng.random(x.size) < 0.1)),
        12.708,
    ),
    "no noise": (lambda rng, x: x + 0.1 * rng.random(x.size), math.inf),
}


def _bounds(draw: Draw, rows: int, seed: int) -> list[float]:
    """Return our bound and theirs on independent rows, and then the two for one run."""
    rng = np.random.default_rng(seed)
    is_member = rng.random(rows) < 0.5
    scores = draw(rng, is_member)
    sides = scores[is_member], scores[~is_member]
    ours = [
        check_scores(*sides, claim=ApproxDP(1, DELTA), one_run=x, confidence=CONFIDENCE).results[0]
        for x in (False, True)
    ]
    peer = CanaryScoreAuditor(*sides)
    return [
        ours[0].lower,
        peer.epsilon_clopper_pearson(1 - CONFIDENCE, DELTA, one_sided=False),
        ours[1].lower,
        peer.epsilon_one_run(1 - CONFIDENCE, DELTA),
    ]


def _rows() -> Iterator[list[str]]:
    for name, (draw, truth) in sized(_LAWS, {"Laplace": _LAWS["Laplace"]}).items():
        for rows in sized((2_000, 20_000), (200,)):
            found = np.array([_bounds(draw, rows, seed) for seed in range(sized(10, 1))])
            cells = [name, f"{truth:.3g}", f"{rows:,}"]
            for ours, theirs in found.T.reshape(2, 2, -1):
                cells += [f"{ours.mean():.3f}", f"{theirs.mean():.3f}", f"{(ours >= theirs).sum()}"]
            yield cells


@click.command()
@quick_option
def main() -> None:
    """Bound ε from simulated scores, by dpaudit and by jax_privacy."""
    shared = ("jax_privacy", "as high")
    print_table(("scores", "true ε", "rows", "independent", *shared, "one run", *shared), _rows())


if __name__ == "__main__":
    main()
