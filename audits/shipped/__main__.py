"""Gives figures for docs/benchmark.md. Run `python -m auditor.audits.shipped`."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import click

from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table

# These are the mechanisms, each with its module and the library that it needs.
SUBJECTS = (
    ("plain", "numpy_laplace", "numpy"),
    ("plain", "numpy_global_gaussian", "numpy"),
    ("plain", "jax_gaussian", "jax"),
    ("jax_training", "optax_dpsgd", "optax"),
    ("jax_training", "jax_privacy_independent", "jax_privacy"),
    ("jax_training", "jax_privacy_correlated --set form=dense", "jax_privacy"),
    ("jax_training", "jax_privacy_correlated --set form=streaming", "jax_privacy"),
    ("opacus_training", "opacus --set rule=SGD", "opacus"),
    ("opacus_training", "opacus --set rule=Adam", "opacus"),
    ("opacus_training", "stock_make_private", "opacus"),
    ("diffprivlib_noise", "diffprivlib_laplace", "diffprivlib"),
    ("diffprivlib_noise", "diffprivlib_gaussian", "diffprivlib"),
    ("diffprivlib_noise", "diffprivlib_geometric", "diffprivlib"),
    ("diffprivlib_noise", "diffprivlib_exponential", "diffprivlib"),
    ("diffprivlib_noise", "diffprivlib_regression --set low=-1", "diffprivlib"),
    ("diffprivlib_noise", "diffprivlib_regression --set low=0", "diffprivlib"),
    ("pipeline_counts", "pipeline_count", "pipeline_dp"),
)


def _cells(result: dict[str, Any]) -> list[str]:
    found = result["accounting"]
    return [found["status"], "" if found["loss"] is None else f"{float(found['loss']):.4f}"]


def _rows() -> Iterator[list[str]]:
    for module, name, library in sized(SUBJECTS, SUBJECTS[:1]):
        if find_spec(library) is None:
            click.echo(f"{library} is not installed, so {name} is left out.", err=True)
            continue
        target = f"{__package__}.{module}::{name}{sized('', ' --samples 1000')}"
        whole, cut = (run_check(f"{target} --set share={share}") for share in (1, 0.95))
        (short,), seconds = cut.results, max(whole.cpu_seconds, cut.cpu_seconds)
        cells = [*_cells(whole.results[0]), *_cells(short), short["verdict"]]
        yield [name.replace("--set ", ""), *cells, f"{seconds:.0f}"]


@click.command()
@quick_option
def main() -> None:
    """Account for each library with the least noise for ε = 1, and with 5% less."""
    headings = "mechanism", "status", "ε", "with 5% less", "ε", "its verdict", "CPU s"
    print_table(headings, _rows())


if __name__ == "__main__":
    main()
