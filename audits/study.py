"""What every study shares: its command, and how a measurement goes into a table or a figure."""

import decimal
import functools
import importlib
import io
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from auditor import AuditError
from auditor.audits.effort import quick_option, sized
from auditor.audits.tables import print_table
from auditor.cli.measuring import configure_process
from auditor.report.files import OutputFile

# Headings, and rows that may be measured as they are read.
Tabulated = tuple[Sequence[str], Iterable[Sequence[str]]]
# Of each interval that a study computes from its own trials.
CONFIDENCE = 0.99


class Interval(NamedTuple):
    """A measurement. A report's entries have the same three attributes."""

    lower: float
    estimate: float
    upper: float


def needs(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise click.ClickException(
            f"this study needs {package.partition('.')[0]}. "
            'In a clone of dpaudit, run: pip install ".[studies]"'
        ) from error


def study(name: str) -> Callable[[Callable[..., Iterable[Tabulated]]], click.Command]:
    """Makes a command of a generator that yields tables, and draws on the figure that it gets.

    Each table is printed before the generator goes on. Its docstring is the command's help, and
    its `click.option`s follow the figure as keywords.
    """

    def decorate(measure: Callable[..., Iterable[Tabulated]]) -> click.Command:
        @click.command(name)
        @click.option(
            "--figure", default=f"{name}.png", show_default=True, help="The PNG to write."
        )
        @quick_option
        @functools.wraps(measure)
        def run(figure: str, **options: Any) -> None:
            configure_process()
            canvas, image = Figure(layout="constrained"), io.BytesIO()
            try:
                file = OutputFile(figure)
                for headings, rows in measure(canvas, **options):
                    print_table(headings, rows)
                canvas.savefig(image, format="png", dpi=100, metadata={"Software": None})
                file.write(image.getvalue())
            except AuditError as error:
                raise click.ClickException(str(error)) from error
            click.echo(f"Wrote {figure}.", err=True)

        return run

    return decorate


def trials_option(default: int) -> Callable[[Any], Any]:
    return click.option(
        "--trials",
        type=click.IntRange(min=2),
        callback=lambda _, __, given: given or sized(default, 4),
        help=f"Independent repeats behind each figure.  [default: {default}]",
    )


def repeated(model: Callable[..., Any], seed: int = 0) -> Callable[..., Any]:
    """Runs a model once for each row of its arguments. Every run of every call has fresh noise."""
    import jax  # Only now, after `configure_process`.
    import numpyro

    def once(row: tuple[Any, ...]) -> Any:
        key, *arguments = row
        return numpyro.handlers.seed(model, key)(*arguments)

    rng, mapped = np.random.default_rng(seed), jax.jit(lambda *rows: jax.lax.map(once, rows))

    def run(*arguments: Any) -> Any:
        trials = len(jax.tree.leaves(arguments)[0])
        keys = rng.integers(2**32, size=(trials, 2), dtype=np.uint32)
        return jax.tree.map(np.asarray, mapped(keys, *arguments))

    return run


def mean_of(trials: Any) -> Interval:
    """Student's interval. Guarantee: asymptotic. Assumes: independent trials."""
    values = np.asarray(trials, float)
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * stats.sem(values)
    return Interval(values.mean() - margin, values.mean(), values.mean() + margin)


def share_of(trials: Any) -> Interval:
    """Clopper and Pearson's interval. Guarantee: finite-sample. Assumes: independent trials."""
    test = stats.binomtest(int(np.count_nonzero(trials)), len(trials))
    lower, upper = test.proportion_ci(CONFIDENCE)
    return Interval(lower, test.statistic, upper)


def is_measured(entry: Any) -> bool:
    return "unavailable" not in entry


def shown(entry: Any, factor: float = 1.0, digits: int = 4) -> str:
    """An `Interval` or a report's entry, as its estimate ± half of its width."""
    if not is_measured(entry):
        return "inconclusive" if "inconclusive" in entry else "not measured"
    width = "" if entry.upper is None else f" ± {factor * (entry.upper - entry.lower) / 2:.2g}"
    return f"{factor * entry.estimate:.{digits}g}{width}"


def spanned(interval: Interval) -> str:
    """For an interval that is not symmetric."""
    return f"{interval.estimate:.3g} ({interval.lower:.3g} to {interval.upper:.3g})"


def audit_table(audits: Iterable[tuple[str, Any]]) -> Tabulated:
    """From pairs of a label and a result of `check`."""
    rows = (
        [label, result.claim.notion, f"{result.claimed:.4g}", limits(result), result.verdict]
        for label, result in audits
    )
    return ("audited", "notion", "claimed", "measured", "verdict"), rows


def limits(entry: Any) -> str:
    """What a result or an entry proves: one figure if its ends agree, and else a lower bound."""
    if entry.upper is not None and entry.scope != "witness":
        return (
            f"{entry.lower:.4g}"
            if math.isclose(entry.lower, entry.upper, rel_tol=1e-6)
            else spanned(entry)
        )
    return f"≥ {decimal.Context(4, decimal.ROUND_FLOOR).create_decimal(entry.lower):g}"


def plot_intervals(axes: Any, points: Iterable[tuple[float, Any]], **style: Any) -> None:
    """A line with error bars, through pairs of a position and an `Interval` or a report's entry."""
    known = [(position, entry) for position, entry in points if is_measured(entry)]
    below = [entry.estimate - entry.lower for _, entry in known]
    above = [0 if entry.upper is None else entry.upper - entry.estimate for _, entry in known]
    positions, estimates = [x for x, _ in known], [entry.estimate for _, entry in known]
    axes.errorbar(positions, estimates, [below, above], capsize=3, **style)
    axes.grid(alpha=0.3)
