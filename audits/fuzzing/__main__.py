"""Audits many random programs, and prints each one whose result is wrong."""

import sys
from collections import Counter

import click
import jax

from auditor.audits.effort import quick_option, sized
from auditor.audits.fuzzing.judging import judge
from auditor.audits.tables import print_table

_OUTCOMES = ("violated", "verified", "not_refuted", "inconclusive", "refused", "no truth")
# Compiled programs would otherwise fill the process's memory maps.
_CLEARED_EVERY = 100


@click.command()
@click.option("--first", default=0, show_default=True, help="The seed of the first program.")
@click.option("--programs", type=click.IntRange(1), help="How many to audit.  [default: 2000]")
@quick_option
def main(first: int, programs: int | None) -> None:
    """Hold the audits of random programs against brute force. Exits 1 if any is wrong."""
    counts: Counter[tuple[str, str]] = Counter()
    for number, seed in enumerate(range(first, first + (programs or sized(2000, 2))), 1):
        program, outcome, fault = judge(seed)
        counts.update([(program.kind, outcome), *[(program.kind, "wrong")] * bool(fault)])
        if fault:
            domain = f"{program.values}, n={program.n}, {program.neighbours}"
            click.echo(f"# Seed {seed}, on {domain}: {fault}\n{program.source}")
        if number % _CLEARED_EVERY == 0:
            jax.clear_caches()
    headings, kinds = (*_OUTCOMES, "wrong"), sorted({kind for kind, _ in counts})
    rows = ([kind, *(str(counts[kind, heading]) for heading in headings)] for kind in kinds)
    print_table(("programs", *headings), rows)
    sys.exit(any(counts[kind, "wrong"] for kind in kinds))


if __name__ == "__main__":
    main()
