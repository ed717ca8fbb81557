"""Finds the fastest way in which a mechanism can be run, and checks that it runs at all."""

import itertools

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.placement import Placement
from auditor.backends.plain import BatchedRunner, LoopedRunner
from auditor.backends.remote import BlackBoxRunner, ClusterRunner
from auditor.backends.runner import Runner
from auditor.core.releases import FORM_ROW, Form
from auditor.errors import AuditError
from auditor.program.ir import Program
from auditor.program.tracing import NotTraceable
from auditor.spec.cases import Setting
from auditor.spec.datasets import columns, length

_PROBED_PAIRS = 12
_NOTHING = "returns None"


def prepare(setting: Setting, obstacles: list[NotTraceable], placement: Placement) -> Runner:
    """The runner to use, given what stopped each faster one."""
    if setting.mechanism.is_black_box:
        return BlackBoxRunner(setting, placement)
    if any(column.dtype.kind == "U" for column in columns(setting.domain._typical())):
        raise AuditError(
            "a NumPyro model cannot take strings. Use whole numbers as codes, or @black_box.",
            setting.mechanism.location,
        )
    if not obstacles:
        return ClusterRunner(setting, placement) if placement.cluster else CompiledRunner(setting)
    is_batched = len(obstacles) == 1 and obstacles[0].batches
    runner = BatchedRunner(setting) if is_batched else LoopedRunner(setting)
    runner.notes[fall_back_note(obstacles[-1])] = None
    return runner


def fall_back_note(obstacle: NotTraceable) -> str:
    return (
        f"the model cannot be compiled, because {obstacle}; it fell back to plain runs, which "
        "are slower and allow only the counts method. jnp.where and cond compile"
    )


def require_output(runner: Runner, most_runs: float) -> int:
    """Stop if the mechanism only ever raises or returns nothing. Gives the runs that it took."""
    try:
        return _probed(runner, most_runs)
    except AuditError as error:
        if not (isinstance(runner, BlackBoxRunner) and runner.can_retreat):
            raise
        # A notebook or a fixture may have set up a library, which a new process knows nothing of.
        runner.retreat(f"there {error.message.partition('. ')[0]}")
        return _probed(runner, most_runs)


def _probed(runner: Runner, most_runs: float) -> int:
    domain, mechanism = runner.setting.domain, runner.setting.mechanism
    full = length(domain._typical())
    seeds = itertools.chain.from_iterable(itertools.islice(domain._seeds(()), _PROBED_PAIRS))
    datasets = (d for d in seeds if length(d) >= min(full, max(1, full - 1)) and runner.can_run(d))
    forms: list[Form] = []
    runs = count = 0
    for dataset in datasets:
        program = runner.program(dataset) if isinstance(runner, CompiledRunner) else None
        if program is not None:
            forms.append(program.form if isinstance(program, Program) else program)
        elif runs + 8 > most_runs:
            return runs
        else:
            # A black box may well answer None to all but a few calls.
            is_silent = mechanism.is_black_box and not any(form.raised for form in forms)
            count = int(min(max(8, 2 * count * is_silent), 128, most_runs - runs)) if runs else 1
            runs += count
            forms += [
                runner.forms[code] for code in np.unique(runner.run(dataset, runs, count)[FORM_ROW])
            ]
        if any(not form.raised and form.text != _NOTHING for form in forms):
            return runs
    errors = [form.raised.error for form in forms if form.raised]
    if errors and len(errors) == len(forms):
        raise errors[0]
    if not errors:
        raise AuditError(
            f"{mechanism.name} returns None{' and has no sites' * (not mechanism.is_black_box)}. "
            "Return what it releases."
            if forms
            else f"{mechanism.name} has a plate of size 0 on every dataset. Check its size.",
            mechanism.location,
        )
    return runs
