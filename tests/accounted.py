"""Runs the accounting of a mechanism without its proof or its audit, on fewer pairs than usual."""

from unittest import mock

from support import ONE, UNIT

from auditor import black_box, check, mechanism
from auditor.accounting import search
from auditor.audits.unproved import without_proof
from auditor.engine.series import Audit

SEEDS, MUTATIONS = 20, 6


def accounting_of(decorated, **params):
    fewer = {"_SEEDS": min(search._SEEDS, SEEDS), "_MUTATIONS": min(search._MUTATIONS, MUTATIONS)}
    fewer["_ROAMING_CALLS"] = 0
    with mock.patch.object(Audit, "_audit"), mock.patch.multiple(search, **fewer), without_proof():
        (result,) = check(decorated, params=params or None, jobs=1).results
    return result.accounting


def of_model(model, claim=ONE, data=UNIT):
    return accounting_of(mechanism(claim=claim, data=data)(model))


def of_box(box, claim=ONE, data=UNIT, **stated):
    return accounting_of(black_box(claim=claim, data=data, **stated)(box))
