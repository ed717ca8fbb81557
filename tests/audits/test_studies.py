import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate
from scipy.special import log_softmax
from support import normal

from auditor.audits import closure, fine_thresholds, information, stability
from auditor.audits.covers import POPULATION, Task
from auditor.audits.reduction import reduce
from auditor.audits.reusable_holdout import CHANCE, RECORDS, analyst
from auditor.audits.semi_private import exponent
from auditor.audits.study import limits, mean_of, repeated, share_of
from auditor.models.grid_thresholds import ramp
from auditor.models.semi_private.thresholds import TARGET, THRESHOLDS

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def test_every_run_of_every_call_has_noise_of_its_own():
    run = repeated(lambda shift: shift + normal())
    first, second = run(np.zeros(50)), run(np.full(50, 100.0))
    assert len({*first.round(8), *(second - 100).round(8)}) == 100
    assert first.max() < 10 < second.min()


def test_the_intervals_have_their_closed_forms():
    # With one degree of freedom, Student's law is Cauchy's.
    assert mean_of([-1, 1]).upper == pytest.approx(math.tan(0.495 * math.pi))
    assert share_of([True] * 20) == pytest.approx((0.005 ** (1 / 20), 1, 1))


@given(st.floats(1e-9, 1e9))
def test_a_printed_lower_bound_is_rounded_down(lower):
    printed = limits(SimpleNamespace(lower=lower, upper=2 * lower, scope="witness"))
    assert 0.999 * lower <= float(printed.removeprefix("≥ ")) <= lower


def test_the_fitted_exponent_follows_the_worst_noise():
    sizes = np.array([10, 100, 1000])
    excess = np.stack([1 / sizes, sizes**-0.5], axis=1)[..., None] * np.ones(5)
    assert exponent(sizes, excess) == pytest.approx((2, 2, 2))


def test_a_covers_floor_and_radius_are_distances_between_ranks():
    task = Task("thresholds", THRESHOLDS, TARGET, vc=1, probe_points=POPULATION)
    rng, ordered = np.random.default_rng(0), np.sort(task.points)
    covers = task.covers(rng, n_public=5, trials=3)
    members = np.searchsorted(ordered, covers.hypotheses)
    distances = np.abs(members[..., None] - np.arange(POPULATION + 1)).min(axis=1) / POPULATION
    floor = distances[:, np.searchsorted(ordered, TARGET)]
    np.testing.assert_allclose(task.quality(covers), [floor, distances.max(axis=1)])
    # So many clean records leave no doubt about the best member.
    np.testing.assert_allclose(task.excess_errors(rng, covers, 50_000, [1])[0], floor)


def test_the_reduced_learner_can_only_label_everything_alike():
    found = reduce(n_public=1, trials=200)
    assert found.only_dummies.lower < 0.99 < found.only_dummies.upper
    assert found.reduced.estimate == pytest.approx(1 - TARGET)


@pytest.mark.parametrize("threshold", [0.1, 0.55, 0.95])
def test_the_ramp_risk_is_the_mean_of_the_models_loss(threshold):
    x, problem = np.linspace(0.4, 0.8, 4001), fine_thresholds.Problems(np.array([0.6]), 0.4)
    losses = ramp(threshold, {"x": x, "y": x >= 0.6}, fine_thresholds.SLOPE)
    found = fine_thresholds.ramp_risk(np.array([threshold]), problem)
    assert found == pytest.approx(integrate.trapezoid(losses, x) / 0.4, abs=1e-3)


def test_the_analyst_overfits_a_plain_holdout_of_pure_noise():
    samples = np.random.default_rng(0).integers(2, size=(3, 1, RECORDS, 1100), dtype=np.uint8)
    ((_, reported, fresh),) = repeated(lambda *s: analyst(lambda h, _: h.mean(axis=0), *s))(
        *samples
    )
    assert reported[-1] > 0.5 + 8 * CHANCE
    assert fresh == pytest.approx(0.5, abs=4 * CHANCE)


def test_on_average_kl_breaks_the_guessed_rules_by_its_closed_form():
    # A fixed value matches just one of two records with probability 2·(1/4)·(3/4).
    assert closure.on_average_kl(closure.confirm) == pytest.approx(3 / 8 * 2 * math.tanh(1))
    # Near a true copy, two changes cost E[changed²] = 3.5 times what one does.
    parts = closure.nearly_all, closure.group(closure.nearly_all, 2)
    one, two = (closure.on_average_kl(part, gamma=30.0) for part in parts)
    assert two / one == pytest.approx(3.5)


def test_the_subsampled_learner_keeps_the_chain_of_bounds():
    point = stability.measure(stability.LEARNERS[1], 4)
    gap, stable, tv = (point.entries[name].upper for name in stability.CHAIN)
    assert point.epsilon == pytest.approx(math.log((1 + math.e) / 2))
    # The exponential mechanism's TV is at most tanh(ε/4), and half of the records are left out.
    assert 0 < gap <= stable <= tv + 1e-12 <= math.tanh(1 / 4) / 2
    assert 0 < point.entries[stability.EXCESS].upper < point.most_excess


def test_the_information_study_shows_that_one_population_is_not_enough(tmp_path, monkeypatch):
    monkeypatch.setattr("auditor.audits.study.configure_process", lambda: None)
    monkeypatch.setattr(information, "GAMMAS", (10.0,))
    done = CliRunner().invoke(information.main, ["--figure", str(tmp_path / "figure.png")])
    *_, everywhere, failed, _ = done.stdout.split("| 10 ")[1].split("|")
    datasets = np.array(list(itertools.product(range(3), repeat=4)))
    losses = np.abs(datasets[..., None] - np.arange(3)).sum(axis=1) / 2
    log_laws = log_softmax(np.log([0.2, 0.3, 0.5]) - 10 * losses, axis=1)
    assert float(everywhere) == pytest.approx(np.ptp(log_laws, axis=0).max() / 4, rel=1e-3)
    assert failed.strip() == "k/n, this population"
