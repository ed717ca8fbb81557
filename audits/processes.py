"""Times `dpaudit check` or `compare` in a process of its own."""

import json
import os
import subprocess
import sys
import time
from typing import Any, NamedTuple


class Measured(NamedTuple):
    results: list[dict[str, Any]]
    # Wall time, with start-up.
    seconds: float
    peak_megabytes: float
    cpu_seconds: float


def run_check(
    arguments: str, *, one_core: bool = False, action: str = "check", proves: bool = True
) -> Measured:
    program = "auditor" if proves else "auditor.audits.unproved"
    command = [sys.executable, "-m", program, action, *arguments.split(), "--json", "-"]
    if one_core:
        command = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *command]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    seconds = time.perf_counter() - started
    return Measured(report["results"], seconds, megabytes, usage.ru_utime + usage.ru_stime)
