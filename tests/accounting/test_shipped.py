"""Real libraries, with the least noise for ε = 1 and with 5% less. Missing ones are skipped."""

import importlib
import math
from importlib.util import find_spec

import pytest
from accounted import accounting_of, of_box

from auditor import GaussianDP, Queries
from auditor.accounting import search

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def few_pairs(monkeypatch):
    monkeypatch.setattr(search, "_SEEDS", 2)
    monkeypatch.setattr(search, "_MUTATIONS", 0)
    monkeypatch.setattr(search, "_RERUNS", 1)


def shipped(library, module, name):
    if not find_spec(library):
        pytest.skip(f"it needs {library}")
    return getattr(importlib.import_module(f"auditor.audits.shipped.{module}"), name)


@pytest.mark.parametrize(
    ("library", "module", "name", "params"),
    [
        ("optax", "jax_training", "optax_dpsgd", {}),
        ("jax_privacy", "jax_training", "jax_privacy_independent", {}),
        ("jax_privacy", "jax_training", "jax_privacy_correlated", {"form": "dense"}),
        ("jax_privacy", "jax_training", "jax_privacy_correlated", {"form": "streaming"}),
        ("opacus", "opacus_training", "opacus", {"rule": "SGD"}),
        ("opacus", "opacus_training", "opacus", {"rule": "Adam"}),
        ("diffprivlib", "diffprivlib_noise", "diffprivlib_laplace", {}),
        ("diffprivlib", "diffprivlib_noise", "diffprivlib_gaussian", {}),
        ("diffprivlib", "diffprivlib_noise", "diffprivlib_geometric", {}),
    ],
)
def test_the_least_noise_is_covered_and_five_percent_less_is_not(library, module, name, params):
    mechanism = shipped(library, module, name)
    whole, cut = (accounting_of(mechanism, share=share, **params) for share in (1.0, 0.95))
    assert (whole.status, whole.loss) == ("covered", pytest.approx(1, rel=0.002))
    assert (cut.status, cut.reason) == ("uncovered", None)
    assert cut.steps[0].file.endswith(f"{module}.py")
    assert cut.steps[0].needed_scale == pytest.approx(whole.steps[0].scale, rel=0.002)


def test_stock_opacus_divides_by_a_size_and_the_rest_is_accounted():
    found = accounting_of(shipped("opacus", "opacus_training", "stock_make_private"))
    assert (found.status, found.loss) == ("uncovered", pytest.approx(1, rel=0.002))
    assert "depends on the number of records" in found.reason
    assert "opacus/optimizers/optimizer.py" in found.reason


def test_the_known_fault_of_diffprivlibs_regression_shows():
    regression = shipped("diffprivlib", "diffprivlib_noise", "diffprivlib_regression")
    assert accounting_of(regression, low=-1).status == "covered"
    assert accounting_of(regression, low=0).loss == math.inf


def test_a_pipeline_count_with_partition_selection(monkeypatch):
    monkeypatch.setattr(search, "_SEEDS", 5)
    count = shipped("pipeline_dp", "pipeline_counts", "pipeline_count")
    whole, cut = (accounting_of(count, share=share) for share in (1.0, 0.95))
    assert (whole.status, whole.loss) == ("covered", pytest.approx(1, rel=0.02))
    assert cut.status == "uncovered"


def spellings_in_torch():
    def in_place(data):
        import torch

        weights = torch.nn.Parameter(torch.tensor(data).float())
        weights.data += torch.empty(3).normal_(0, 2)
        return weights

    def with_alpha(data):
        import torch

        return torch.tensor(data).add_(torch.randn(6).double()[::2], alpha=2).relu().tolist()

    def by_a_distribution(data):
        import torch

        return torch.distributions.Normal(torch.tensor(data), 2).sample()

    def from_numpy(data, rng):
        import torch

        return torch.tensor(data) + torch.from_numpy(rng.normal(0, 2, 3))

    return [in_place, with_alpha, by_a_distribution, from_numpy]


@pytest.mark.skipif(not find_spec("torch"), reason="it needs PyTorch")
@pytest.mark.parametrize("box", spellings_in_torch())
def test_gaussian_noise_in_pytorch(box):
    found = of_box(box, GaussianDP(0.5), Queries(3, norm="l2"))
    assert (found.status, found.loss) == ("covered", pytest.approx(0.5, rel=1e-5))
