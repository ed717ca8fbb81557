"""Runs a proof alone, with no search."""

import os
from unittest import mock

import jax

from auditor import mechanism
from auditor.backends.compiled import CompiledRunner
from auditor.posterior.runner import PosteriorRunner
from auditor.program.calling import IsPosterior
from auditor.proof.prover import Prover
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of


def prover_of(audited, **params):
    """Give a decorated function's prover, and its first claim."""
    with jax.enable_x64(True):
        case = expand([mechanism_of(audited) or audited], params)[0]
        try:
            runner = CompiledRunner(case.setting)
        except IsPosterior:
            runner = PosteriorRunner(case.setting)
    return Prover(runner, case.domain), case.claim._distance


def strictly(prover, claim):
    """A fault of the prover's own is raised, and not taken for a reason."""
    with mock.patch.dict(os.environ, DPAUDIT_DEBUG="1"):
        return prover.proof(claim)


def proof_of(model, claim, data, **stated):
    return strictly(*prover_of(mechanism(claim=claim, data=data, **stated)(model)))
