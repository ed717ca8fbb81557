"""dpaudit's pytest plugin. It imports nothing of the auditor until a test asks for an audit."""

from __future__ import annotations

import hashlib
import itertools
import os
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

# Of the false-alarm rate, for audits that run outside any test, as when a module is imported.
_OUTSIDE_TESTS = 0.05


class Suite:
    """One run of pytest, as `auditor.testing` sees it."""

    def __init__(self, config: pytest.Config) -> None:
        self.root, self._config = config.rootpath, config
        self.item: pytest.Item | None = None
        # A test that is run again goes on counting.
        self._calls: dict[pytest.Item | None, Iterator[int]] = defaultdict(itertools.count)

    def take_share(self) -> float:
        """Of the false-alarm rate, for one audit.

        Guarantee: the shares of all audits of the run add up to at most 1. Each selected test gets
        an equal part, and its k-th audit 1 / (k·(k + 1)) of that.
        Assumes: each test runs in one process. Every worker of pytest-xdist collects them all.
        """
        k = next(self._calls[self.item]) + 1
        if self.item:
            part = (1 - _OUTSIDE_TESTS) / max(len(self.item.session.items), 1)
        else:  # The workers and their controller may each make such audits.
            worker = getattr(self._config, "workerinput", {})
            part = _OUTSIDE_TESTS / 2 / worker.get("workercount", 1)
        return part / (k * (k + 1))

    def record(self, text: str) -> None:
        """What a pass checked. `pytest -rP` shows it."""
        if self.item:
            self.item.add_report_section("call", "dpaudit", text)

    def report_path(self) -> Path:
        """A test's next failure overwrites its last."""
        cache = getattr(self._config, "cache", None)
        folder = cache.mkdir("dpaudit") if cache else Path(tempfile.mkdtemp(prefix="dpaudit-"))
        name = self.item.nodeid if self.item else ""
        return folder / f"{hashlib.sha256(ascii(name).encode()).hexdigest()[:12]}.json"

    def rerun_command(self) -> str:
        if self.item is None:
            return "pytest"
        names = self.item.nodeid.partition("::")[2]
        path = os.path.relpath(self.item.path, self._config.invocation_params.dir)
        return shlex.join(["pytest", f"{path}::{names}"])


# The last is the one that is running: a test may run pytest in its own process.
suites: list[Suite] = []


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "known_violation(reason): dpaudit must refute this test's claim. A pass, an inconclusive "
        "audit and any other error fail the test.",
    )
    suites.append(Suite(config))
    config.add_cleanup(suites.pop)  # type: ignore[arg-type]


# The older kind of wrapper, since installing dpaudit must not break an old pytest.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    if known := item.get_closest_marker("known_violation"):
        from auditor.testing import ClaimViolated

        reason = known.args[0] if known.args else known.kwargs.get("reason", "known violation")
        item.add_marker(pytest.mark.xfail(reason=reason, raises=ClaimViolated, strict=True))
    suite = suites[-1]
    suite.item = item
    yield
    suite.item = None


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """List the claims that passed and are uncovered. Their text has come from any worker."""
    lines = [
        f"{report.nodeid}: {line.removeprefix('UNCOVERED').strip()}"
        for report in terminalreporter.stats.get("passed", ())
        for title, text in report.sections
        if "dpaudit" in title
        for line in text.splitlines()
        if line.startswith("UNCOVERED")
    ]
    if lines:
        terminalreporter.section("claims that their noise does not cover", yellow=True)
        advice = 'Show why with -rP. Make them fail with require="covered".'
        for line in (*lines, advice):
            terminalreporter.write_line(line)
