import pytest

from auditor import check
from auditor.models import gaussian
from auditor.spec.loading import load

# These folders, and the models with a population or a public sample, have tests of their own.
BUNDLED = [
    found
    for found in load("auditor.models")
    if not {"benchmark", "bugs", "learners"} & set(found.function.__module__.split("."))
    and found.population is None
    and found.public is None
]
KINDS = {
    "laplace",
    "gaussian",
    "geometric",
    "randomized_response",
    "exponential",
    "noisy_max",
    "histogram",
    "sparse_vector",
}


def test_every_kind_has_a_correct_model_and_a_broken_twin():
    modules = {found.function.__module__.removeprefix("auditor.models.") for found in BUNDLED}
    assert modules == KINDS | {f"broken.{kind}" for kind in KINDS}


@pytest.mark.parametrize("found", BUNDLED, ids=lambda m: f"{m.function.__module__}.{m.name}")
def test_the_broken_models_are_caught_and_the_correct_ones_come_close(found):
    model = found.function.__globals__[found.name]
    for result in check(model, samples=1_000_000).results:
        if ".broken." in found.function.__module__:
            assert result.verdict == "violated"
        else:
            assert result.verdict in ("not_refuted", "verified")
            assert result.lower > 0.7 * result.claimed


@pytest.mark.parametrize(("delta", "sigma"), [(1e-5, 3.73063163), (1e-10, 5.86777775)])
def test_the_gaussian_is_calibrated_analytically(delta, sigma):
    assert gaussian.analytic_sigma(1.0, delta) == pytest.approx(sigma, rel=1e-8)
