"""`dpaudit compare` on the bundled posterior samplers, against their known losses.

Run `python -m auditor.audits.posteriors`. Its figures are in docs/benchmark.md.
"""

from collections.abc import Iterator

import click

from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table

# By enumeration, closed forms, or a long simulation of Gaussian posteriors.
_TRUTHS = {
    "finite_gibbs --delta 0.01": {
        "pure_dp": "3.926236",
        "approx_dp": "3.487289",
        "random_dp": "3.146740",
        "on_average_kl": "0.2387316",
        "gap": "0.1193658",
    },
    "beta_bernoulli": {"pure_dp": "3.988984", "kl": "0.1095620", "on_average_kl": "0.04314175"},
    "broken.beta_bernoulli": {"pure_dp": "∞", "kl": "0.6020074", "on_average_kl": "0.04997207"},
    "normal_mean": {"on_average_kl": "0.07998400", "gap": "0.1599680"},
    "linear_regression": {"pure_dp": "88.56 to 98", "on_average_kl": "0.003499", "gap": "0.003499"},
    "logistic_regression": {"on_average_kl": "the gap", "gap": "the KL"},
}


def _rows() -> Iterator[list[str]]:
    for arguments, truths in list(_TRUTHS.items())[: sized(None, 1)]:
        (result,), seconds, megabytes, _ = run_check(
            f"auditor.models.{arguments}", action="compare"
        )
        for place, (name, truth) in enumerate(truths.items()):
            entry = (result["variants"] | result["generalization"])[name]
            sides = ("lower", "estimate", "upper")[: 1 if entry["scope"] == "witness" else 3]
            digits = 7 if entry["scope"] == "witness" or entry["guarantee"] == "exact" else 4
            limits = [f"{float(entry[side]):.{digits}g}" for side in sides] + [""] * (
                3 - len(sides)
            )
            cost = [f"{seconds:.0f}", f"{megabytes:.0f}"] if place == 0 else ["", ""]
            yield [arguments.split()[0] * (place == 0), name, truth, *limits, *cost]


@click.command()
@quick_option
def main() -> None:
    """Compare each bundled posterior sampler with its known losses."""
    print_table(("model", "quantity", "truth", "lower", "estimate", "upper", "s", "MB"), _rows())


if __name__ == "__main__":
    main()
