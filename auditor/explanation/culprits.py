"""A sample site that carries part of a violation's loss, as the report holds it."""

from decimal import ROUND_CEILING, Context, Decimal

from auditor.report.model import Fields
from auditor.runtime.program import Site
from auditor.spec.claims import Promise


def culprit(
    site: Site,
    share: float,
    observed: str,
    remedy: str | None,
    *,
    scale: float | None = None,
    shift: float | None = None,
    needed_scale: float | None = None,
) -> Fields:
    file, _, line = (site.location or "").rpartition(":")
    return Fields(
        name=site.label,
        file=file or None,
        line=int(line) if file else None,
        distribution=site.family.distribution.__name__,
        share=min(float(share), 1.0),
        scale=scale,
        shift=shift,
        needed_scale=needed_scale,
        description="; ".join(filter(None, (observed, remedy))),
    )


def stated(claim: Promise) -> str:
    return f"{claim._symbol} = {claim._claimed:.4g}"


def rounded_up(value: float) -> float:
    """To four digits. The last of a solver's digits do not count, so that 0.2 stays 0.2."""
    return float(Context(4, ROUND_CEILING).create_decimal(Decimal(value * (1 - 1e-7))))
