"""Fills in the HTML templates. Whatever they are given stays text."""

from functools import cache
from typing import Any

import jinja2

from auditor.report.characters import legible


def render(template: str, **values: Any) -> str:
    return legible(_environment().get_template(template).render(values))


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("auditor.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
