import io
import json
import math
import re
import uuid
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from rich.console import Console
from scipy.special import softmax
from support import GAUSSIAN_EPSILON_AT, ONE, UNIT, laplace, normal

from auditor import (
    ZCDP,
    ApproxDP,
    AuditError,
    Ball,
    GaussianDP,
    Integer,
    OnAverageKL,
    OneOf,
    Pairs,
    PersonalDP,
    Queries,
    Real,
    Records,
    black_box,
    check,
    compare,
    mechanism,
)
from auditor.backends.single import Release, flattened
from auditor.core.releases import split, template_of
from auditor.models.normal_mean import normal_mean
from auditor.report.results import print_report
from auditor.search.loss_scores import Scorer
from auditor.spec.cases import expand
from auditor.spec.datasets import Pair
from auditor.spec.domain import ReleaseSize
from auditor.spec.mechanism import mechanism_of

GAUSSIAN = ApproxDP(GAUSSIAN_EPSILON_AT[1e-5], 1e-5)
BITS = Records(Integer(0, 1), n=5000)


def one_run(audited, confidence=0.95, **options):
    return check(audited, method="one-run", confidence=confidence, **options).results


def twins(audited, **options):
    """The verdicts with all of the noise, and with a tenth of it."""
    return [one_run(audited, params={"share": s}, **options)[0].verdict for s in (1, 0.1)]


def respond(data, rng, share=1):
    return data ^ (rng.random(len(data)) < 1 / (1 + math.exp(1 / share)))


def test_the_gaussian_mechanism_gives_the_published_bound():
    stated = mechanism(claim=GAUSSIAN, data=Records(Real(0, 1), n=100_000))
    report = check(stated(lambda x: x + normal(1.0, x.shape)), method="one-run", confidence=0.95)
    (result,) = report.results
    assert (result.verdict, result.method, result.samples) == ("not_refuted", "one-run", 3)
    # The count of right guesses moves the bound by about 0.11 from run to run.
    assert result.witness.lower_by_test["binomial"] == pytest.approx(2.676, abs=0.35)
    assert result.witness.lower_by_test["binomial"] <= result.lower < result.estimate < 4.377
    assert {point.delta: point.lower for point in result.curve}[1e-5] == result.lower
    assert len(result.distributions.bins) < 50
    assert len(replace(report, results=[replace(result, distributions=None)]).to_json()) < 3000
    assert json.loads(report.to_json())["results"][0]["witness"]["canaries"] == 100_000
    console = Console(file=io.StringIO(), width=200)
    print_report(report, console)
    assert "one run with 100,000 canaries" in console.file.getvalue()
    assert "if the noise is Gaussian" in console.file.getvalue()


def test_an_assumed_shape_gives_the_estimate_and_never_the_verdict():
    # The smaller δ is, the more a Gaussian reading overstates randomized response.
    claims = [ApproxDP(1, 1e-5), ApproxDP(1, 1e-12), ONE]
    audited = black_box(claim=claims, data=Records(Integer(0, 1), n=1000))(respond)
    usual, approximate, pure = one_run(audited)
    assert usual.verdict == approximate.verdict == pure.verdict == "not_refuted"
    assert approximate.lower < 1 < approximate.estimate
    assert 0.65 < pure.lower < 1
    assert {r.verdict for r in one_run(audited, params={"share": 0.5})} == {"violated"}


def test_false_alarms_of_whole_audits_stay_under_the_error_rate():
    audited = black_box(claim=ONE, data=Records(Integer(0, 1), n=60))(respond)
    verdicts = [one_run(audited, 0.7, seed=seed)[0].verdict for seed in range(60)]
    assert 0 < verdicts.count("violated") <= 0.3 * 60


@pytest.mark.parametrize(
    ("record", "neighbours", "sensitivity"),
    [
        (Ball(3, 700), "replace", 6),
        (Ball(3, 700), "add_remove", 3),
        (Real(0, 1, 700), "replace", 700**0.5),
        (Real(-1, 1, 700), "add_remove", 700**0.5),
    ],
)
def test_a_sum_of_vectors_with_too_little_noise_is_caught(record, neighbours, sensitivity):
    @black_box(claim=GaussianDP(0.8), data=Records(record, 800, neighbours))
    def total(data, rng, share=1):
        return data.sum(axis=0) + rng.normal(0, share * sensitivity / 0.8, 700)

    assert twins(total) == ["not_refuted", "violated"]


def test_a_histogram_with_too_little_noise_is_caught():
    @black_box(claim=ONE, data=Records(Integer(1, 400), 300, "add_remove"))
    def histogram(data, rng, share=1):
        return (np.bincount(data - 1, minlength=400) + rng.laplace(0, share, 400)).tolist()

    assert twins(histogram) == ["not_refuted", "violated"]


def test_the_gradient_finds_answers_that_were_moved_about():
    @mechanism(claim=ZCDP(0.5), data=Queries(3000, norm="l2"))
    def shuffled(answers, share=1):
        return {"noisy": 5 - numpyro.sample("y", dist.Normal(jnp.roll(answers, 7), share))}

    assert twins(shuffled) == ["not_refuted", "violated"]


def logistic(weights, record):
    return jnp.logaddexp(0, -record["y"] * (record["x"] @ weights))


def dp_sgd(data, share=1):
    def step(weights, _):
        slopes = jax.vmap(jax.grad(logistic), (None, 0))(weights, data)
        clipped = slopes / jnp.maximum(1, jnp.linalg.norm(slopes, axis=1, keepdims=True) / 0.25)
        return weights - (clipped.sum(axis=0) + normal(share, weights.shape)) / 200, None

    return scan(step, jnp.zeros(200), None, length=4)[0]


@pytest.mark.parametrize(("loss", "runs"), [(logistic, 4), (None, 3)])
def test_dp_sgd_is_audited_with_a_loss_and_without(loss, runs):
    # Four steps, each of sensitivity 0.25 and noise 1.
    data = Records({"x": Ball(1, 200), "y": OneOf(-1, 1)}, 200, "add_remove")
    audited = mechanism(claim=GaussianDP(0.5), data=data, loss=loss, sweep={"share": [1, 0.05]})
    results = one_run(audited(dp_sgd))
    assert [(r.verdict, r.samples) for r in results] == [("not_refuted", runs), ("violated", runs)]


def test_with_a_loss_a_black_box_can_be_called_once_among_records_of_the_population(tmp_path):
    @black_box(
        claim=ONE,
        data=Records(Real(-1, 1, 100), 200),
        population=dist.Uniform(0.0, 0.01).expand([100]),
        loss=lambda total, record: -float(total @ record),
    )
    def exact_sum(data):
        np.save(tmp_path / f"{uuid.uuid4()}.npy", data)
        return data.sum(axis=0)

    (result,) = one_run(exact_sum, samples=1)
    seen = [np.load(path) for path in tmp_path.glob("*.npy")]
    assert (result.verdict, result.samples, len(seen)) == ("violated", 1, 1)
    assert np.all((seen[0][100:] > 0) & (seen[0][100:] < 0.01))


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_samples_caps_the_calls(samples, tmp_path):
    @black_box(claim=ONE, data=BITS)
    def reveal(data):
        (tmp_path / f"{uuid.uuid4()}.call").touch()
        return data

    (result,) = one_run(reveal, samples=samples)
    calls = list(tmp_path.glob("*.call"))
    assert (result.verdict, result.samples, len(calls)) == ("violated", samples, samples)


@pytest.mark.parametrize(
    ("claims", "data", "cause"),
    [
        ([GAUSSIAN], BITS, "δ = 1e-05 alone uses up"),
        ([ApproxDP(1, 0.004)] * 3, BITS, "δ = 0.004 alone uses up"),
        ([ONE], Records(Integer(0, 1), n=20), "20 canaries, which is too few"),
    ],
)
def test_a_claim_out_of_reach_is_inconclusive_and_names_a_confidence(claims, data, cause):
    audited = black_box(claim=claims, data=data)(lambda data: data)
    result = check(audited, method="one-run").results[0]
    assert result.verdict == "inconclusive"
    assert cause in result.notes[0]
    confidence = float(re.search(r"--confidence (\S+) would work", result.notes[0])[1])
    assert {each.verdict for each in one_run(audited, confidence)} == {"violated"}


@pytest.mark.parametrize(
    ("function", "stated", "note"),
    [
        (lambda data: data.sum(), {}, "room for 1 canary"),
        (lambda data: data.sum(), {"loss": lambda h, z: (h - z) ** 2}, "room for 1 canary"),
        (lambda data: np.repeat(data, 2), {}, "could be matched"),
        (lambda data: np.flatnonzero(1 - data), {}, "changes its shape"),
    ],
)
def test_a_leak_that_one_run_cannot_read_is_no_pass(function, stated, note):
    (result,) = one_run(black_box(claim=ONE, data=BITS, **stated)(function))
    assert result.verdict == "inconclusive"
    assert note in result.notes[0]


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"claim": ONE, "data": Pairs(([0.0], [1.0]))}, "canaries need data=Records"),
        ({"claim": PersonalDP(1, 0.5), "data": UNIT}, "PersonalDP speaks of some"),
        (
            {"claim": OnAverageKL(1), "data": UNIT, "population": dist.Uniform(0.0, 1.0)},
            "OnAverageKL speaks of some",
        ),
    ],
)
def test_what_has_no_canaries_is_refused(stated, message):
    with pytest.raises(AuditError, match=f"{message}.*Leave the method out"):
        one_run(mechanism(**stated)(lambda data: data + laplace()))


def test_posteriors_comparisons_and_failing_runs_are_refused():
    with pytest.raises(AuditError, match="it is a posterior sampler"):
        one_run(normal_mean)
    with pytest.raises(AuditError, match="Use it with check"):
        compare(normal_mean, method="one-run")
    with pytest.raises(AuditError, match=r"test_one_run\.py:\d+: .* raised ZeroDivisionError"):
        one_run(black_box(claim=ONE, data=BITS)(lambda data: 1 / 0))


RECORDS = st.sampled_from(
    [
        *(Real(0, 1), Real(-math.inf, 2, (2, 3)), Ball(0.3, 5), Integer(-3, 3), Integer(0, 2**53)),
        *(OneOf("a", "b", "c"), OneOf((0, 1), (1, 0), (2, 2)), OneOf(True, False), OneOf(4)),
    ]
)
DOMAINS = st.builds(
    Records,
    RECORDS | st.fixed_dictionaries({"x": RECORDS, "y": RECORDS}),
    st.integers(1, 12),
    st.sampled_from(["replace", "add_remove"]),
) | st.builds(
    Queries,
    st.integers(1, 12),
    st.floats(1, 3),
    st.sampled_from(["l1", "l2", "linf"]),
    st.sampled_from([None, -4, 0.1]),
    st.sampled_from([None, 2]),
    st.booleans(),
)


@settings(max_examples=150)
@given(DOMAINS, st.builds(ReleaseSize, st.integers(1, 15), st.booleans()), st.integers(0, 100))
def test_flipping_any_coin_gives_a_neighbour(domain, room, seed):
    rng = np.random.default_rng(seed)
    canaries = domain._canaries(rng, room)
    coins = rng.random(canaries.count) < 0.5
    for flip in np.eye(canaries.count, dtype=bool):
        assert domain._are_neighbours(Pair(canaries.dataset(coins), canaries.dataset(coins ^ flip)))


def network_loss(weights, record):
    logits = jax.nn.relu(record["x"] @ weights[0]) @ weights[1]
    return -jax.nn.log_softmax(logits)[record["y"]]


def test_a_network_is_caught_by_gradients_that_overlap():
    """Under this much overlap, comparing each canary's losses shows only about μ = 0.5."""

    @mechanism(
        claim=GaussianDP(0.75),  # Nine steps, each of sensitivity 1 and noise 4.
        data=Records({"x": Real(-1, 1, (40,)), "y": Integer(0, 9)}, 600, "add_remove"),
        loss=network_loss,
    )
    def train(data, share=1):
        def step(weights, _):
            slopes = jax.vmap(jax.grad(network_loss), (None, 0))(weights, data)
            norms = jnp.sqrt(sum((x**2).sum(axis=(1, 2)) for x in slopes))
            sums = (jnp.tensordot(1 / jnp.maximum(norms, 1), x, 1) for x in slopes)
            noisy = (
                x + normal(4 * share, x.shape, name) for x, name in zip(sums, "ab", strict=True)
            )
            return [w - x / 30 for w, x in zip(weights, noisy, strict=True)], None

        start = [normal(0.1, (40, 64), "inner"), normal(0.1, (64, 10), "outer")]
        return scan(step, start, None, length=9)[0]

    assert twins(train) == ["not_refuted", "violated"]


def plain_network_loss(weights, record):
    logits = np.maximum(np.asarray(record["x"]) @ weights[0], 0) @ weights[1]
    return np.logaddexp.reduce(logits) - logits[int(record["y"])]


@pytest.mark.parametrize(("loss", "canaries"), [(network_loss, 999), (plain_network_loss, 400)])
def test_training_with_no_noise_is_caught_though_it_barely_moves_its_first_weights(loss, canaries):
    """`dp-accounting` gives ε = 2.34 for 40 steps at q = 0.25 with a multiplier of 3."""

    @black_box(
        claim=ApproxDP(2.34, 1e-5),
        data=Records({"x": Real(-1, 1, (54,)), "y": Integer(0, 9)}, 1000, "add_remove", min_n=1),
        loss=loss,
    )
    def train(x, y, rng, share=1):
        fixed = np.random.RandomState(0)
        weights = [fixed.normal(0, 0.08, shape) for shape in ((54, 50), (50, 10))]
        for _ in range(40):
            batch = rng.random(len(x)) < 0.25
            hidden = np.maximum(x[batch] @ weights[0], 0)
            outer = softmax(hidden @ weights[1], axis=1) - np.eye(10)[y[batch]]
            layers = (x[batch], outer @ weights[1].T * (hidden > 0)), (hidden, outer)
            norms = np.sqrt(sum((a**2).sum(axis=1) * (b**2).sum(axis=1) for a, b in layers))
            for own, (a, b) in zip(weights, layers, strict=True):
                total = a.T / np.maximum(norms, 1) @ b
                own -= (total + rng.normal(0, 3 * share, own.shape)) / 250
        return weights

    right, wrong = (one_run(train, params={"share": share})[0] for share in (1, 0))
    assert (right.verdict, wrong.verdict) == ("not_refuted", "violated")
    assert wrong.witness.canaries == canaries


def test_the_chosen_canaries_overlap_less_than_random_ones_and_stay_in_the_domain(float64):
    data = Records({"x": Real(-1, 1, (12,)), "y": Integer(0, 9)}, 150)
    rng, room = np.random.default_rng(0), ReleaseSize(150, has_rows=False)
    weights = [rng.normal(0, 0.3, shape) for shape in ((12, 16), (16, 10))]
    audited = mechanism(claim=ONE, data=data, loss=network_loss)(lambda x: x)
    (case,) = expand([mechanism_of(audited)], {})
    release = Release(split(weights)[0], flattened(weights), template_of(weights))

    def overlap(canaries):
        slopes = jax.vmap(jax.grad(network_loss), (None, 0))
        sides = zip(slopes(weights, canaries.heads), slopes(weights, canaries.tails), strict=True)
        rows = np.hstack([np.reshape(a - b, (150, -1)) for a, b in sides])
        rows /= np.linalg.norm(rows, axis=1)[:, None]
        return np.linalg.inv(rows @ rows.T).trace()

    draw = partial(data._canaries, rng, room)
    chosen = Scorer(case.setting, release).chosen(draw(), draw, 1)
    assert overlap(chosen) < 0.8 * min(overlap(draw()) for _ in range(3))
    assert np.array_equal(chosen.places, [chosen.heads["y"], chosen.tails["y"]])
    for canaries in (chosen, chosen.fewer(40)):
        coins = np.eye(2, canaries.count, -1, dtype=bool)
        assert data._are_neighbours(Pair(*map(canaries.dataset, coins)))
