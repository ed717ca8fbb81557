"""Outputs of adaptive mechanisms that almost never occur are found, bounded and replayed."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats
from stored_reports import against_baseline, replayed, saved
from support import audit, coin, laplace, runner_of

from auditor import Integer, PureDP, Queries, Records
from auditor.report.page import to_html
from auditor.search import rare_outputs

pytestmark = pytest.mark.usefixtures("unoptimised")
RUNS = {"samples": 400_000}

# The mended one loses 1/2 on the threshold and 1/2 on the hit. Where the other shows a low hit, the
# threshold cannot shift, so each of the five answers loses 1/4.
SPARSE = """
@mechanism(claim=PureDP(1), data=Queries(5, norm="linf"))
def sparse(answers, shows={}):
    bar = numpyro.sample("bar", dist.Laplace(0.0, 2.0))
    noisy = numpyro.sample("noisy", dist.Laplace(answers, 4.0))
    first = jnp.argmax(noisy >= bar)
    is_hit = noisy[first] >= bar
    shown = jnp.where(is_hit & (noisy[first] < -20), noisy[first], 0)
    return jnp.where(is_hit, first, -1), shown * shows
"""


@pytest.fixture(autouse=True)
def paves_at_a_small_budget(monkeypatch):
    monkeypatch.setattr(rare_outputs, "_LEAST_PLANNED", 0)
    monkeypatch.setattr(rare_outputs, "_USUAL_PLANNED", 800_000)


def test_an_answer_that_is_shown_in_a_rare_branch_is_caught_and_replayed(write):
    path = write(SPARSE.format(1))
    report = saved(path, **RUNS)
    (found,) = report.results
    assert (found.verdict, "paved" in found.witness) == ("violated", True)
    assert 0.9 * 1.25 < found.lower <= 1.25
    assert found.witness.probability_b < 1e-9
    assert "the event" in to_html(report)
    (again,) = replayed(path).results
    assert (again.verdict, again.pairs, "paved" in again.witness) == ("violated", 1, True)

    assert [each.change for each in against_baseline(path, **RUNS).baseline] == ["unchanged"]

    write(SPARSE.format(0))
    assert [result.verdict for result in replayed(path).results] == ["not_refuted"]
    (kept,) = saved(path, **RUNS).results
    assert kept.verdict == "not_refuted"


def test_a_paved_witness_has_the_probabilities_that_quadrature_gives():
    def last_hit(answers):
        bar, noisy = laplace(2.0, name="bar"), answers + laplace(4.0, (6,))
        return (noisy[:-1] < bar).all() & (noisy[-1] >= bar) & (bar < -12)

    def chance(answers):
        def density(bar):
            below = stats.laplace.cdf(bar, answers, 4.0)
            return stats.laplace.pdf(bar, 0, 2.0) * below[:-1].prod() * (1 - below[-1])

        return integrate.quad(density, -90, -12, epsabs=0, epsrel=1e-8)[0]

    result = audit(last_hit, PureDP(9), Queries(6, norm="linf", low=-15, high=0), **RUNS)
    witness = result.witness
    truths = [chance(np.array(side)) for side in (witness.a, witness.b)]
    assert "paved" in witness
    assert [witness.probability_a, witness.probability_b] == pytest.approx(truths, rel=0.03)
    assert 1 < result.lower <= math.log(truths[0] / truths[1])


def test_the_worst_of_many_cells_is_found_when_each_entry_says_little():
    def two_rounds(bit):
        kept = coin(jnp.where(bit[0] == 1, 0.625, 0.375), (9,), "kept")
        return coin(jnp.where(kept, 0.55, 0.45), name="sent") * (laplace() < 99)

    truth = 9 * math.log(0.5125 / 0.4875)
    result = audit(two_rounds, PureDP(truth), Records(Integer(0, 1), n=1), samples=2_000_000)
    assert 0.85 * truth < result.lower <= truth


def test_an_output_that_one_dataset_never_gives_shows_more_than_counting_could():
    def no_noise_on_the_answers(answers):
        return answers >= laplace(20.0)

    result = audit(no_noise_on_the_answers, data=Queries(6, norm="linf"), **RUNS)
    assert result.lower > math.log(RUNS["samples"] / 20)


def test_the_gradient_of_an_events_probability_is_right_with_more_draws_than_anchors(float64):
    """The first of two noisy answers wins with probability 1 − (2 + d)·exp(−d)/4, at a gap d."""
    runner = runner_of(lambda x: x[0] + laplace() > x[1] + laplace(name="other"), Queries(2))
    data = np.array([1.0, 0.0])
    wins = runner.run(data, 0, 100_000)[1] == 1
    slope = (math.exp(-1) / 2) / (1 - 3 * math.exp(-1) / 4)
    assert runner.gradient(data, 0, wins) == pytest.approx([slope, -slope], abs=0.01)
