"""A violation as a test to paste. The user's text enters it only inside string literals."""

import ast
import pprint
import re
import textwrap
from typing import Any

from auditor.options import ONE_RUN
from auditor.report.model import Result, plain

# Characters. A longer event is searched for again on the pair, and a longer pair in the domain.
_LONGEST_EVENT, _LONGEST_PAIR = 700, 3000
_WIDTH = 84
_IMPORT = "from auditor.testing import assert_private"


def pasteable_test(result: Result) -> str:
    """It fails while the leak is there, and passes once it is mended."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", result.mechanism).strip("_") or "mechanism"
    arguments = [ascii(result.target) if result.target else name]
    values = {key: _literal(result.params[key]) for key in result.chosen}
    if params := [f"{key!a}: {text}" for key, text in values.items() if text]:
        arguments.append("params={" + ", ".join(params) + "}")
    if result.method == ONE_RUN:
        arguments.append(f"method={ONE_RUN!r}")
    if result.verdict != "violated":
        arguments.append("floats=True")
    elif witness := _witness(result):
        text = pprint.pformat(witness, width=_WIDTH, compact=True, sort_dicts=False)
        escaped = text.encode("ascii", "backslashreplace").decode()
        arguments.append("witness=" + escaped.replace("\n", "\n" + " " * len("witness=")))
    lines = [
        f"# Add {key!a} to params: its value has no literal." for key in values if not values[key]
    ]
    lines += ["# Define the mechanism here, as it was."] * (result.target is None)
    lines += ["assert_private(", *(textwrap.indent(f"{x},", "    ") for x in arguments), ")"]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{_IMPORT}\n\n\ndef test_{name}_keeps_its_claim():\n{body}"


def _literal(value: Any) -> str | None:
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, float) and isinstance(plain(value), str):
        return f"float({plain(value)!r})"
    try:
        return ascii(ast.literal_eval(repr(value)))
    except (SyntaxError, ValueError):
        return None


def _witness(result: Result) -> dict[str, Any] | None:
    whole = plain(result.witness)
    if whole is None or whole["a"] is None:
        return None
    witness = {"claim": plain(result.claim)} | _part(whole, "a", "b", "public")
    if len(str(witness)) > _LONGEST_PAIR:
        return None
    # An exact method, a tilt and a posterior's search each work out their own event from the pair.
    is_counted = result.method in ("trace", "counts") and "tilt" not in whole
    event = _part(whole["event"], "description", "axes", "cells", "scores", "forms")
    if is_counted and len(str(event)) <= _LONGEST_EVENT:
        witness |= {"method": result.method, "event": event} | _part(
            whole, "order", "shares_hidden"
        )
    return witness


def _part(data: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: data[name] for name in names if name in data}
