"""Measures accounting's cost on a large network. Run `python -m auditor.audits.shipped.size`."""

import logging
import resource
import time
import warnings
from functools import partial
from typing import Any

import click
import numpy as np
import torch
from opacus import GradSampleModule
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from torch.utils.data import TensorDataset

from auditor import black_box
from auditor.accounting import black_boxes
from auditor.accounting.calls import Question, answer, counted
from auditor.accounting.runs import Subject, survey_of
from auditor.audits.effort import quick_option, sized
from auditor.audits.shipped.opacus_training import trained
from auditor.audits.shipped.problem import CLAIM, CLIP, EXAMPLES, FEATURES, RATE, N, multiplier
from auditor.audits.tables import print_table
from auditor.backends.black_box import Caller
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of


def large_network(x: np.ndarray, y: np.ndarray, width: int = 997, steps: int = 100) -> Any:
    layers = [torch.nn.Linear(FEATURES, width), torch.nn.Tanh(), torch.nn.Linear(width, width)]
    model = GradSampleModule(
        torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(width, 2))
    )
    optimiser = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.01),
        noise_multiplier=multiplier(RATE, steps),
        max_grad_norm=CLIP,
        expected_batch_size=int(RATE * N),
    )
    rows = TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))
    return trained(model, optimiser, DPDataLoader(rows, sample_rate=RATE), steps)


def _megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


@click.command()
@quick_option
def main() -> None:
    """Time two plain training runs, and then one pair's accounting, in this process."""
    torch.set_num_threads(1)
    # Opacus remarks on every empty batch, and PyTorch on Opacus's hooks.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "Full backward hook")
    found = mechanism_of(black_box(claim=CLAIM, data=EXAMPLES)(large_network))
    assert found is not None
    (case,) = expand([found], sized({}, {"width": 4, "steps": 4}))
    caller, pair = Caller(case.setting), next(case.domain._seeds(()))
    weights = len(caller.run(pair.a, 0, 1)) - 1
    started = time.process_time()
    for dataset in pair:
        caller.run(dataset, 0, 1)
    plain, own = time.process_time() - started, _megabytes()
    execute = partial(black_boxes.execute, caller)
    question = Question(
        Subject(pair, N - 1, None, 0), survey_of(execute, pair.a, 1), CLAIM, None, 0.0
    )
    started = time.process_time()
    result, calls = counted(execute, np.inf, answer, question)
    spent = time.process_time() - started
    headings = "weights", "two runs, s", "one pair, s", "ratio", "calls", "more MB", "ε"
    figures = f"{plain:.1f}", f"{spent:.1f}", f"{spent / plain:.1f}", str(calls)
    more = f"{_megabytes() - own:.0f}"
    print_table(headings, [[f"{weights:,}", *figures, more, f"{result.account.loss:.4f}"]])


if __name__ == "__main__":
    main()
