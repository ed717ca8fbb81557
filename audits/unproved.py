"""Leaves the proof out of an audit, so that a measurement of the search gets all of it.

`python -m auditor.audits.unproved` takes the arguments of `dpaudit`.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from auditor.cli.commands import main
from auditor.engine.runners import RunnerCache
from auditor.proof.prover import Proof


def without_proof() -> AbstractContextManager[Any]:
    return mock.patch.object(RunnerCache, "proof", return_value=Proof(reason="none was tried"))


if __name__ == "__main__":
    with without_proof():
        main()
