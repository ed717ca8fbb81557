"""Run `python -m auditor.audits.bayesian`. Its figures are in docs/benchmark.md."""

from collections.abc import Iterator
from typing import Any

import click

from auditor.audits.bayesian.published import ON_AVERAGE_KL
from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table

_GROUPED = (
    "centred_schools",
    "non_centred_schools",
    "schools_by_hand",
    "baseball",
    "baseball_by_hand",
)
_TUTORIALS = (
    "horseshoe",
    "negative_binomial",
    "lkj",
    "gaussian_process",
    "neural_network",
    "mixture",
)


def _compared(target: str, *only: str) -> tuple[dict[str, Any], str]:
    options = "".join(f" --only {name}" for name in only) + sized("", " --samples 20000")
    measured = run_check(f"auditor.audits.bayesian.{target}{options}", action="compare")
    (result,) = measured.results
    entries = result["variants"] | result["generalization"] | result["per_instance"]
    return entries, f"{measured.cpu_seconds:.0f}"


def _shown(entry: dict[str, Any]) -> str:
    if "unavailable" in entry:
        return "inconclusive" if "inconclusive" in entry else ""
    return f"{entry['estimate']:.3g} ({entry['lower']:.3g} to {entry['upper']:.3g})"


def _averages() -> Iterator[list[str]]:
    targets = [f"published::{name}" for name in ON_AVERAGE_KL]
    targets += [f"real_data::{name}" for name in _GROUPED]
    targets += [f"tutorials::{name}" for name in _TUTORIALS]
    for target in targets[: sized(None, 1)]:
        name = target.partition("::")[2]
        entries, seconds = _compared(target, "on_average_kl", "gap")
        truth = f"{ON_AVERAGE_KL[name]:.3g}" if name in ON_AVERAGE_KL else ""
        yield [name, truth, _shown(entries["on_average_kl"]), _shown(entries["gap"]), seconds]


def _people() -> Iterator[list[str]]:
    entries, seconds = _compared("real_data::crime")
    people = entries["leave_one_out"]
    for row in sorted(people["rows"], key=lambda row: -row["estimate"])[:3]:
        yield [f"row {row['row']}", _shown(row), f"{row['epsilon']:.3g}", ""]
    yield ["median", f"{people['median']:.3g}", "", seconds]


@click.command()
@quick_option
def main() -> None:
    """Measure the averages of everyday models, and then every row of `compare` on real data."""
    print_table(("model", "truth", "on-average KL", "gap", "CPU s"), _averages())
    if sized(True, False):
        print_table(("crime", "KL", "ε", "CPU s"), _people())


if __name__ == "__main__":
    main()
