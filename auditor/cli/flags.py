"""The options that several commands take."""

from collections.abc import Callable
from typing import Any

import click

from auditor.options import DEFAULT_CONFIDENCE, METHODS

Command = Callable[..., int]


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


run_options = _all_of(
    click.option(
        "--seed", default=0, metavar="N", show_default=True, help="Seed of all randomness."
    ),
    click.option(
        "--confidence",
        default=DEFAULT_CONFIDENCE,
        metavar="P",
        show_default=True,
        help="Chance that all bounds of the run hold together.",
    ),
    click.option("--samples", type=float, metavar="N", help="Runs to spend on each result."),
    click.option(
        "--time", type=float, metavar="SECONDS", help="Time to spend on all results together."
    ),
    click.option(
        "--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Set a parameter."
    ),
    click.option("--jobs", type=int, metavar="N", help="Cores to use.  [default: all, up to 8]"),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option(
        "--json", "json_path", metavar="PATH|-", help="Write the report as JSON; - is stdout."
    ),
    click.option("--junit", "junit_path", metavar="PATH", help="Write it as JUnit XML."),
    click.option("--html", "html_path", metavar="PATH", help="Write it as one page, with figures."),
)

search_options = _all_of(
    click.argument("targets", metavar="FILE[::NAME]...", nargs=-1, required=True),
    run_options,
    click.option(
        "--method", type=click.Choice(METHODS), default="auto", help="Use this method alone."
    ),
    click.option(
        "--baseline",
        metavar="REPORT.json",
        help="Try this report's witnesses first, and say if a loss rose or fell.",
    ),
    click.option(
        "--inference-data", metavar="PATH", help="Save a posterior's chains as NetCDF, for ArviZ."
    ),
)
