"""Gives figures for docs/benchmark.md. Run `python -m auditor.audits.libraries [LIBRARY]...`."""

import importlib
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version

import click

from auditor import check
from auditor.audits.effort import quick_option, sized
from auditor.audits.tables import print_table
from auditor.options import DEFAULT_CONFIDENCE
from auditor.spec.loading import load

# By module, the distribution that it audits.
LIBRARIES = {"diffprivlib": "diffprivlib", "opendp": "opendp", "pydp": "python-dp"}


def _rows(libraries: Sequence[str], samples: int | None) -> Iterator[list[str]]:
    modules = {name: f"{__package__}.{name}_boxes" for name in libraries}
    boxes = [
        (name, found.name) for name in libraries for found in load(modules[name])[: sized(None, 1)]
    ]
    # So that all rows hold together.
    confidence = 1 - (1 - DEFAULT_CONFIDENCE) / len(boxes)
    for name, box in boxes:
        audited = getattr(importlib.import_module(modules[name]), box)
        for result in check(audited, confidence=confidence, samples=samples).results:
            params = ", ".join(f"{key}={value}" for key, value in result.params.items())
            delta = f", δ = {result.claim.delta:.4g}" if "delta" in result.claim else ""
            yield [
                f"{name} {version(LIBRARIES[name])}",
                f"`{box}({params})`" if params else f"`{box}`",
                result.neighbours,
                f"{'ρ' if 'rho' in result.claim else 'ε'} = {result.claimed:.4g}{delta}",
                f"`{result.verdict}`",
                f"{result.lower:.2f}",
                f"{result.samples:,}",
            ]


@click.command()
@click.argument("libraries", nargs=-1, type=click.Choice(list(LIBRARIES)))
@click.option("--samples", type=click.IntRange(1), help="Calls for each row.")
@quick_option
def main(libraries: Sequence[str], samples: int | None) -> None:
    """Audit these libraries, or all three."""
    for name in libraries or LIBRARIES:
        try:
            version(LIBRARIES[name])
        except PackageNotFoundError:
            raise click.UsageError(
                f"{name} is not installed. In a clone of dpaudit, run: pip install '.[libraries]'"
            ) from None
    headings = "library", "mechanism", "neighbours", "claim", "verdict", "lower", "calls"
    print_table(headings, _rows(libraries or list(LIBRARIES), samples or sized(None, 500)))


if __name__ == "__main__":
    main()
