"""The `--quick` option, with which every measurement here can be tried in seconds."""

from typing import TypeVar

import click

T = TypeVar("T")


def _remember(context: click.Context, _: click.Parameter, is_quick: bool) -> None:
    context.meta[__name__] = is_quick


quick_option = click.option(
    "--quick",
    is_flag=True,
    is_eager=True,  # The defaults of other options depend on it.
    expose_value=False,
    callback=_remember,
    help="A row or two of each table on a small budget, to see that it works.",
)


def sized(full: T, quick: T) -> T:
    context = click.get_current_context(silent=True)
    return quick if context and context.meta.get(__name__) else full
