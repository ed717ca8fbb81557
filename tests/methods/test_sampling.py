import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from domain_checks import domains
from hypothesis import given, settings
from numpyro.contrib.control_flow import cond, scan
from support import (
    LAPLACE_KL,
    LAPLACE_TV,
    ONE,
    UNIT,
    UNIT_ADD_REMOVE,
    audit,
    coin,
    laplace,
    two_sided_geometric,
    unseen,
)

from auditor import (
    Ball,
    Integer,
    KLPrivacy,
    OneOf,
    PureDP,
    Queries,
    Real,
    Records,
    TVPrivacy,
    check,
    mechanism,
)


def test_laplace_is_bounded_within_one_percent_by_default():
    result = audit(lambda data: data.sum() + laplace(), samples=None)
    assert (result.verdict, result.method, result.guarantee) == (
        "not_refuted",
        "trace",
        "finite_sample",
    )
    assert 0.99 <= result.lower <= 1 <= result.upper
    assert abs(result.witness.shift["noise"]) == pytest.approx(1)


def test_laplace_two_percent_over_its_claim_is_violated_by_default():
    result = audit(lambda data: data.sum() + laplace(1 / 1.02), samples=None)
    assert result.verdict == "violated"
    assert result.lower <= 1.02


@pytest.mark.parametrize("claim", [KLPrivacy(LAPLACE_KL), TVPrivacy(LAPLACE_TV)])
@pytest.mark.parametrize("method", ["trace", "counts"])
def test_kl_and_tv_are_bounded_within_five_percent(claim, method):
    result = audit(lambda data: data.sum() + laplace(), claim, samples=None, method=method)
    assert result.method == method
    assert 0.95 * claim.epsilon < result.lower <= claim.epsilon


def in_a_plate(data, scale):
    with numpyro.plate("records", len(data)):
        return numpyro.sample("x", dist.Laplace(data, scale))


def in_a_scan(data, scale):
    def step(total, x):
        total += x + laplace(scale)
        return total, total

    return scan(step, 0.0, data)[1]


def in_a_cond(data, scale):
    return cond(
        coin(0.5) > 0, lambda x: x + laplace(scale), lambda x: laplace(scale) - x - 50, data.sum()
    )


def mixed_pytree(data, scale):
    high = data.sum() + laplace(2 * scale, name="test") > 0
    return {"high": high, "rest": (data.sum() + laplace(2 * scale), "label", None)}


def latent_sites_only(data, scale):
    numpyro.sample("x", dist.Laplace(data.sum(), scale))


@pytest.mark.parametrize(
    "model",
    [
        lambda data, scale: numpyro.sample("x", dist.Laplace(data.sum(), scale)),
        lambda data, scale: (data.sum() - scale * laplace()) / 7,
        lambda data, scale: data.sum() * jnp.ones(2) + laplace(2 * scale, (2,)),
        lambda data, scale: (
            data.round().sum().astype(int) + two_sided_geometric(1 / scale).astype(int)
        ),
        lambda data, scale: jnp.exp(data.sum() + laplace(scale)).clip(0.5, 20),
        lambda data, scale: (
            data.sum() + (2 * coin(0.5) - 1) * numpyro.sample("size", dist.Exponential(1 / scale))
        ),
        in_a_plate,
        in_a_scan,
        in_a_cond,
        mixed_pytree,
        latent_sites_only,
    ],
)
def test_however_it_is_written_five_percent_too_little_noise_is_caught(model):
    correct = audit(lambda data: model(data, 1.0), samples=600_000)
    assert correct.verdict == "not_refuted"
    assert correct.lower > 0.95
    assert audit(lambda data: model(data, 0.95), samples=600_000).verdict == "violated"


def test_columns_go_to_the_arguments_of_their_names():
    domain = Records({"x": Ball(1, 2), "y": OneOf(-1, 1)}, n=4)
    by_name = audit(lambda x, y=None: (x[:, 0] * y).sum() + laplace(2.0), data=domain)
    whole = audit(lambda data: (data["x"][:, 0] * data["y"]).sum() + laplace(2.0), data=domain)
    assert 0.99 < by_name.lower == whole.lower <= 1
    assert set(by_name.witness.a) == {"x", "y"}


def test_release_names_the_sites_that_count():
    def model(data):
        secret = numpyro.deterministic("secret", data.sum())
        numpyro.sample("noisy", dist.Laplace(secret, 1.0))
        return secret

    verdicts = [
        check(mechanism(claim=ONE, data=UNIT, release=release)(model), samples=50_000)
        .results[0]
        .verdict
        for release in (["noisy"], ["noisy", "secret"], None)
    ]
    assert verdicts == ["not_refuted", "violated", "violated"]


@pytest.mark.parametrize(
    ("is_corner", "domain"),
    [
        (lambda data: jnp.all(data == 1), Records(Real(0, 1), n=200)),
        (lambda data: jnp.all(data == -2), Records(Real(-2, -1, shape=(3,)), n=50)),
        (lambda data: jnp.all(data == 9), Records(Integer(0, 9), n=30, neighbours="add_remove")),
        (lambda data: len(data) == 0, Records(Real(0, 1), n=200, neighbours="add_remove")),
        (lambda data: len(data) == 200, Records(Real(0, 1), n=200, neighbours="add_remove")),
        (lambda data: jnp.any(data == 0.37), UNIT),
        (lambda data: data.sum() > 137, Records(Integer(0, 1), n=200)),
        (lambda data: jnp.all(data == 20), Queries(6, low=0, high=20)),
        (lambda data: data[0] > 500, Queries(2)),
    ],
)
def test_a_leak_on_one_corner_of_the_domain_is_found(is_corner, domain):
    def model(data, leak):
        return 0.01 * jnp.tanh(data.sum()) + leak * is_corner(data) + laplace()

    assert audit(lambda data: model(data, 2.0), data=domain).verdict == "violated"
    assert audit(lambda data: model(data, 0.9), data=domain).verdict == "not_refuted"


def test_add_remove_lists_the_sizes_that_it_visited():
    result = audit(lambda data: len(data) + laplace(), data=Records(Real(0, 1), 50, "add_remove"))
    assert result.sizes == [0, 1, 2, 49, 50]
    assert result.lower > 0.99


def test_a_model_is_traced_for_each_size_and_not_for_each_pair():
    sizes = []

    def model(data):
        sizes.append(len(data))
        return data.sum() + laplace()

    assert audit(model, data=UNIT_ADD_REMOVE).pairs > 50
    # The second trace checks that the model holds no randomness of its own, and the last two are
    # for the plain runs that check the witness.
    assert sorted(sizes[:-2]) == [0, 0, 1, 1, 2, 2, 4, 4, 5, 5]


@pytest.mark.parametrize("samples", [3_000, 50_000, 5_000_000])
def test_a_given_budget_is_used_and_never_exceeded(samples):
    assert (
        0.99 * samples
        <= audit(lambda data: data.sum() + laplace(0.1), samples=samples).samples
        <= samples
    )


def test_by_default_a_settled_audit_stops_early():
    settled = audit(lambda data: data.sum() + laplace(0.5), samples=None)
    growing = audit(lambda data: data.sum() + laplace(1e-9), samples=None)
    assert settled.samples < growing.samples / 2


def test_a_given_time_is_used():
    assert audit(lambda data: data.sum() + laplace(), samples=None, time=3).seconds >= 3


@pytest.mark.parametrize("samples", [1, 7, 20, 100])
def test_a_budget_that_could_refute_nothing_is_inconclusive(samples):
    result = audit(lambda data: data.sum() + laplace(), samples=samples)
    assert result.verdict == "inconclusive"
    assert result.samples <= samples
    assert "--samples" in result.notes[-1]


def test_a_claim_beyond_the_reach_of_the_runs_is_inconclusive():
    result = audit(lambda data: data.sum() + unseen(jax.random.laplace, 0.01), PureDP(50))
    assert result.verdict == "inconclusive"


def test_one_seed_gives_one_report():
    def report(seed):
        model = mechanism(claim=ONE, data=UNIT)(lambda data: data.sum() + laplace())
        (result,) = json.loads(check(model, seed=seed, samples=30_000).to_json())["results"]
        return result | {"seconds": 0}

    assert report(1) == report(1) != report(2)


def test_the_confidence_is_shared_among_the_results():
    def first_lower(claims):
        model = mechanism(claim=claims, data=UNIT)(lambda data: data.sum() + laplace())
        return check(model, samples=30_000, confidence=0.9).results[0].lower

    assert first_lower([ONE] * 10) < first_lower([ONE])


def test_a_changed_constant_is_not_served_from_the_cache():
    weights = np.ones(5)
    model = lambda data: data @ weights + laplace()  # noqa: E731
    assert audit(model).verdict == "not_refuted"
    weights = np.full(5, 2.0)
    assert audit(model).verdict == "violated"


def test_the_audit_is_in_float64_and_leaves_the_callers_setting_alone():
    dtypes = set()

    def model(data):
        dtypes.add(data.dtype)
        return data.sum() + laplace()

    audit(model, samples=1000)
    assert dtypes == {np.dtype("float64")}
    assert jnp.ones(1).dtype == jnp.float32


def test_a_decorated_model_is_still_an_ordinary_model():
    model = mechanism(claim=ONE, data=UNIT)(lambda data, scale=1.0: data.sum() + laplace(scale))
    assert list(numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(jnp.ones(3))) == [
        "noise"
    ]


def test_the_witness_alone_is_enough_to_see_the_leak():
    def model(data):
        return data.sum() * jnp.ones(2) + laplace(1.0, (2,))

    witness = json.loads(check(mechanism(claim=ONE, data=UNIT)(model), samples=300_000).to_json())[
        "results"
    ][0]["witness"]

    def frequency(data):
        keys = jax.random.split(jax.random.key(0), 100_000)
        releases = np.array(
            jax.vmap(lambda key: numpyro.handlers.seed(model, key)(jnp.array(data)))(keys)
        )
        bins = []
        for axis in witness["event"]["axes"]:
            if axis["kind"] == "entry":
                values = releases[:, axis["entry"]]
            elif axis["kind"] == "linear":
                values = releases[:, axis["entries"]] @ axis["weights"]
            else:
                values = sum(
                    map(np.interp, releases.T[axis["entries"]], axis["knots"], axis["levels"])
                )
            bins.append(1 + np.searchsorted(axis["edges"], values))
        return np.mean([cell in witness["event"]["cells"] for cell in np.transpose(bins).tolist()])

    assert frequency(witness["a"]) == pytest.approx(witness["probability_a"], abs=0.02)
    assert math.log(frequency(witness["a"]) / frequency(witness["b"])) == pytest.approx(2, abs=0.15)


@settings(max_examples=12)
@given(domains)
def test_every_witness_is_a_pair_of_neighbours_inside_its_domain(case):
    domain, are_neighbours = case

    def model(data):
        return sum(jnp.sin(column).sum() for column in jax.tree.leaves(data)) + laplace()

    witness = audit(model, data=domain, samples=100_000, method="counts").witness
    assert are_neighbours(witness.a, witness.b)
