"""A small network trained by Opacus, which releases only its final weights."""

import itertools
from typing import Any

import numpy as np
import torch
from opacus import GradSampleModule, PrivacyEngine
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from torch.utils.data import DataLoader, TensorDataset

from auditor import Records, black_box
from auditor.audits.shipped.problem import (
    CLAIM,
    CLIP,
    EXAMPLE,
    EXAMPLES,
    FEATURES,
    RATE,
    STEPS,
    N,
    multiplier,
)


def _network(width: int = 4) -> torch.nn.Module:
    layers = torch.nn.Linear(FEATURES, width), torch.nn.Tanh(), torch.nn.Linear(width, 2)
    return torch.nn.Sequential(*layers)


def _rows(x: np.ndarray, y: np.ndarray) -> TensorDataset:
    return TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y))


def trained(model: Any, optimiser: Any, batches: Any, steps: int = STEPS) -> torch.Tensor:
    for x, y in itertools.islice(itertools.chain.from_iterable(itertools.repeat(batches)), steps):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


@black_box(claim=CLAIM, data=EXAMPLES, sweep={"rule": ["SGD", "Adam"]})
def opacus(x: np.ndarray, y: np.ndarray, rule: str, share: float = 1.0) -> torch.Tensor:
    """The rate, the steps and the divisor are fixed, and so do not depend on len(x)."""
    model = GradSampleModule(_network())
    optimiser = DPOptimizer(
        getattr(torch.optim, rule)(model.parameters(), lr=0.1),
        noise_multiplier=share * multiplier(),
        max_grad_norm=CLIP,
        expected_batch_size=int(RATE * N),
    )
    return trained(model, optimiser, DPDataLoader(_rows(x, y), sample_rate=RATE))


@black_box(claim=CLAIM, data=Records(EXAMPLE, n=N, neighbours="add_remove", min_n=N - 1))
def stock_make_private(x: np.ndarray, y: np.ndarray, share: float = 1.0) -> torch.Tensor:
    """`make_private` divides by a batch size that it works out from len(x)."""
    model = _network()
    private = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(_rows(x, y), batch_size=int(RATE * N)),
        noise_multiplier=share * multiplier(),
        max_grad_norm=CLIP,
    )
    return trained(*private)
