"""Provides the `dpaudit` command."""

from auditor.cli.commands import main

__all__ = ["main"]
