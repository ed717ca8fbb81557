"""A table of mechanisms, for `dpaudit list`."""

import inspect
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from auditor.errors import display_path
from auditor.spec.cases import expand
from auditor.spec.mechanism import Mechanism
from auditor.spec.notions import describe_claim


def print_mechanisms(mechanisms: Sequence[Mechanism], console: Console) -> None:
    for mechanism in mechanisms:
        cases = expand([mechanism], {}) if mechanism.claim is not None else []
        module = mechanism.function.__module__ or ""
        source = module if module.startswith("auditor.") else display_path(mechanism.file)
        console.print(Text(f"{source}::{mechanism.name}", "bold"))
        claims = dict.fromkeys(describe_claim(case.claim._as_data()) for case in cases)
        domains = dict.fromkeys(repr(case.setting.domain) for case in cases)
        lines = [
            (inspect.getdoc(mechanism.function) or "").partition("\n")[0],
            f"{'; '.join(claims)} on {'; '.join(domains)}" if cases else "no claim",
        ]
        for line in filter(None, lines):
            console.print(Text(f"  {line}"))
