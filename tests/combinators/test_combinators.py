import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from scipy import stats
from support import ONE, ONE_BIT, UNIT, coin, laplace

from auditor import (
    ZCDP,
    ApproxDP,
    AuditError,
    GaussianDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    Pairs,
    PureDP,
    Queries,
    Real,
    Records,
    RenyiDP,
    TVPrivacy,
    black_box,
    check,
    compose,
    group,
    mechanism,
    postprocess,
    subsample,
)
from auditor.combinators import operations
from auditor.combinators.models import uniform_rows
from auditor.models.finite_gibbs import gibbs_choice
from auditor.spec.datasets import as_data
from auditor.spec.loading import load
from auditor.spec.users import Group

pytestmark = pytest.mark.usefixtures("unoptimised")

FAIR = dist.Bernoulli(0.5)
BITS = Records(Integer(0, 1), n=3)


def flipped(bit, epsilon, name="coin"):
    return coin(jax.nn.sigmoid(epsilon * (2 * bit - 1)), name=name)


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=ONE_BIT)
def response(data, epsilon=1.0):
    return flipped(data[0], epsilon)


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=BITS)
def responses(data, epsilon=0.5):
    return coin(jax.nn.sigmoid(epsilon * (2 * data - 1)))


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=UNIT)
def total(data, epsilon=1.0):
    return data.sum() + laplace(1 / epsilon)


@mechanism(claim=ONE, data=UNIT)
def continuous_posterior(data):
    mean = numpyro.sample("mean", dist.Uniform(0, 1))
    numpyro.factor("fit", -jnp.abs(data - mean).sum() / 2)


def only(combined, **options):
    (result,) = check(combined, **options).results
    return result


def assert_tight(result, truth):
    assert result.verdict == "verified"
    assert result.claimed == pytest.approx(truth)
    assert result.lower == pytest.approx(truth)


def amplified(epsilon, q):
    return math.log(1 + q * (math.exp(epsilon) - 1))


@pytest.mark.parametrize(("q", "kept"), [(0.25, 0.25), (0.3, 0.25), (1, 1)])
def test_the_subsampling_lemma_is_attained(q, kept):
    assert_tight(only(subsample(response, q)), amplified(1, kept))


def test_poisson_subsampling_attains_it_too():
    @mechanism(claim=ONE, data=Records(Integer(0, 1), n=2, neighbours="add_remove"))
    def any_one(data):
        return flipped(jnp.any(data == 1), 1.0)

    assert_tight(only(subsample(any_one, 0.2)), amplified(1, 0.2))


def test_a_large_subsample_is_sampled():
    result = only(subsample(total, 0.25), samples=3_000_000)
    assert result.verdict == "not_refuted"
    assert 0.9 * amplified(1, 0.25) < result.lower < amplified(1, 0.25)


def test_an_unlisted_subsample_is_uniform_and_in_random_order():
    def draw(key):
        return handlers.seed(uniform_rows, key)(20, 3)

    rows = np.asarray(jax.vmap(draw)(jax.random.split(jax.random.key(0), 200_000)))
    kinds, counts = np.unique(rows, axis=0, return_counts=True)
    assert kinds.tolist() == [list(each) for each in itertools.permutations(range(20), 3)]
    assert stats.chisquare(counts).pvalue > 1e-6


def test_a_subsample_does_not_hide_a_broken_part():
    broken = mechanism(claim=PureDP(0.9), data=ONE_BIT)(lambda data: flipped(data[0], 1.0))
    assert only(subsample(broken, 0.25)).verdict == "violated"


def test_a_subsample_whose_release_has_its_size_falls_back_to_plain_runs():
    @mechanism(claim=ONE, data=Records(Integer(0, 1), n=1, neighbours="add_remove"))
    def each_bit(data):
        return data

    assert only(subsample(each_bit, 0.5), samples=600).verdict == "violated"


def test_a_subsampled_posterior_is_a_mixture_of_posteriors():
    @mechanism(claim=PureDP(2), data=ONE_BIT)
    def guess(data):
        bit = numpyro.sample("bit", dist.Bernoulli(0.1))
        numpyro.factor("fit", -1.0 * (bit != data[0]))

    # Conditioning the choice of record on the data would give other odds.
    on_one, on_zero = 0.1 / (0.1 + 0.9 / math.e), 0.1 / (0.1 + 0.9 * math.e)
    result = only(subsample(guess, 0.5))
    assert result.lower == pytest.approx(math.log((on_one + on_zero) / (2 * on_zero)))


def test_composition_adds_and_shares_a_parameter_only_where_it_agrees():
    @mechanism(claim=lambda epsilon: PureDP(epsilon), data=ONE_BIT)
    def quieter(data, epsilon=0.25):
        return flipped(data[0], epsilon)

    three = compose(response, quieter, response)
    assert_tight(only(three), 2.25)
    assert_tight(only(three, params={"epsilon": 0.5, "epsilon_2": 0.1}), 1.1)


def test_an_adaptive_part_gets_the_release_before_it():
    @mechanism(claim=ONE, data=ONE_BIT)
    def second(data, previous=0, surplus=0.0):
        return flipped(data[0], 1.0 + surplus * previous)

    assert only(second, params={"surplus": 0.5}).verdict == "verified"
    assert_tight(only(compose(response, second)), 2)
    assert only(compose(response, second), params={"surplus": 0.5}).lower == pytest.approx(2.5)


def test_on_average_kl_adds_only_for_independent_parts():
    # The bit changes half of the time, and then the KL is tanh(1/2).
    stated = {"claim": OnAverageKL(math.tanh(0.5) / 2), "data": ONE_BIT}
    first = mechanism(population=FAIR, **stated)(lambda data: flipped(data[0], 1.0))
    again = mechanism(population=dist.Bernoulli(0.5), **stated)(lambda data: flipped(data[0], 1.0))
    adaptive = mechanism(population=FAIR, **stated)(lambda data, previous: flipped(data[0], 1.0))
    other = mechanism(population=dist.Bernoulli(0.1), **stated)(lambda data: data[0])
    assert_tight(only(compose(first, again)), math.tanh(0.5))
    for second in (adaptive, other):
        with pytest.raises(AuditError, match="no theorem gives"):
            check(compose(first, second))


@pytest.mark.parametrize(("replaces", "claims"), [(True, [OnAverageKL(3)]), (False, [])])
def test_a_claim_about_adding_a_record_says_nothing_of_replacing_one(replaces, claims):
    assert operations.composed([[OnAverageKL(1)], [KLPrivacy(2)]], replaces=replaces) == claims


def test_post_processing_keeps_the_claim_and_may_lower_the_loss():
    assert_tight(only(postprocess(response, lambda bit: {"not": 1 - bit})), 1)
    noisier = only(postprocess(response, lambda bit: flipped(bit, 1.0)))
    kept = 1 / (1 + math.exp(-1))
    assert noisier.claimed == 1
    assert noisier.lower == pytest.approx(
        math.log((kept**2 + (1 - kept) ** 2) / (2 * kept * (1 - kept)))
    )


@pytest.mark.parametrize(("k", "truth"), [(1, 0.5), (2, 1.0), (7, 1.5)])
def test_a_group_loses_k_times_as_much(k, truth):
    assert_tight(only(group(responses, k)), truth)


@pytest.mark.parametrize(
    "data", [UNIT, Records(Real(0, 1), 5, "add_remove"), Queries(2, norm="l1")], ids=repr
)
def test_groups_are_searched(data):
    one = mechanism(claim=PureDP(0.5), data=data)(lambda data: data.sum() + laplace(2.0))
    result = only(group(one, 3), samples=300_000)
    assert result.verdict == "not_refuted"
    assert result.lower > 0.97 * 1.5


def test_a_gibbs_posterior_has_k_times_its_on_average_kl():
    with pytest.raises(AuditError, match="no theorem gives"):
        check(group(group(gibbs_choice, 1, claim=OnAverageKL(1)), 2))
    one, three = (only(group(gibbs_choice, k, claim=OnAverageKL(9))) for k in (1, 3))
    assert three.neighbours == "replace:3"
    assert three.estimate == pytest.approx(3 * one.estimate)


@pytest.mark.parametrize("neighbours", ["replace", "add_remove"])
def test_a_group_lists_just_the_pairs_of_its_definition(neighbours):
    domain = Group(Records(Integer(0, 1), 3, neighbours), 2)
    listing = domain._listing()
    listed = {tuple(tuple(as_data(listing.dataset(k))) for k in pair) for pair in listing.pairs}
    datasets = [rows for size in range(4) for rows in itertools.product((0, 1), repeat=size)]

    def is_near(a, b):
        a, b = sorted((a, b), key=len)
        if neighbours == "replace":
            return len(a) == len(b) == 3 and 0 < sum(np.not_equal(a, b)) <= 2
        return 0 < len(b) - len(a) <= 2 and a in itertools.combinations(b, len(a))

    assert listed == {pair for pair in itertools.product(datasets, repeat=2) if is_near(*pair)}
    assert len(listed) <= domain._count_pairs()


def test_black_boxes_combine_too():
    @black_box(claim=PureDP(2), data=ONE_BIT)
    def box(data, rng, epsilon=2.0):
        return data[0] ^ (rng.random() < 1 / (1 + math.exp(epsilon)))

    combined = postprocess(compose(subsample(box, 0.5), subsample(box, 0.5)), sum)
    assert only(combined, samples=8000).verdict == "not_refuted"
    assert only(combined, samples=8000, params={"epsilon": 8.0}).verdict == "violated"
    assert len(compose(box, response)(np.ones(1, int))) == 2


def test_a_combined_mechanism_is_an_ordinary_model():
    nested = compose(
        *[subsample(postprocess(subsample(response, 0.5), lambda x: flipped(x, 1.0)), 0.5)] * 2
    )
    sites = handlers.trace(handlers.seed(nested, 0)).get_trace(jnp.ones(4, int), epsilon=2.0)
    assert len(sites) == 8


def test_a_file_may_combine_a_mechanism_and_its_table_from_another_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "bits.csv").write_text("bit\n0\n1\n")
    (tmp_path / "inner" / "combinable.py").write_text(
        "from auditor import *\n"
        "@mechanism(data=Records(Integer(0, 1), 2), population=Table('bits.csv'))\n"
        "def leak(data): return data[0]\n"
    )
    (tmp_path / "outer.py").write_text(
        "from auditor import group\nfrom inner.combinable import leak\npairs = group(leak, 2)\n"
    )
    (found,) = load(str(tmp_path / "outer.py"))
    assert (found.name, found.line) == ("pairs", 3)
    assert found.population.path == str(tmp_path / "inner" / "bits.csv")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: subsample(len, 0.5), "takes a mechanism"),
        (lambda: subsample(response, 0), "above 0"),
        (lambda: subsample(continuous_posterior, 0.5), "continuous latents"),
        (lambda: compose(response, total), "one domain"),
        (lambda: group(response, 0), "group's k"),
        (
            lambda: group(mechanism(data=Pairs(([0], [1])))(lambda data: data), 2),
            "cannot take steps",
        ),
        (lambda: postprocess(response, lambda x: numpyro.factor("f", 1.0 * x)), "cannot observe"),
    ],
)
def test_what_cannot_be_combined_is_refused(build, message):
    with pytest.raises(AuditError, match=message):
        check(build())


laws = st.lists(st.floats(0.01, 1), min_size=3, max_size=3).map(lambda x: np.divide(x, sum(x)))
NOTIONS = [PureDP(0), ApproxDP(0, 0.01), KLPrivacy(0), TVPrivacy(0), RenyiDP(8, 0), GaussianDP(0)]


def loss(claim, p, q):
    return max(float(claim._loss(np.log(a), np.log(b))) for a, b in ((p, q), (q, p)))


def tightest(notion, *chain):
    """The claim that holds between any two of these laws."""
    worst = max(loss(notion, *pair) for pair in itertools.combinations(chain, 2))
    return type(notion)(**vars(notion) | {notion._measured: max(worst, 0.0)})


def holds(claim, p, q):
    return claim is None or not claim._is_refuted_by(loss(claim, p, q) - 1e-7)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([*NOTIONS, ZCDP(0)]), laws, laws, laws, laws, st.floats(0.01, 1))
def test_the_theorems_hold_on_any_small_laws(notion, p, q, r, s, share):
    mixed = [(1 - share) * r + share * law for law in (p, q)]
    assert holds(operations.subsampled(tightest(notion, p, q, r), share, keeps_size=True), *mixed)
    step = max(tightest(notion, p, r), tightest(notion, r, q), key=lambda claim: claim._claimed)
    assert holds(operations.grouped(step, 2), p, q)
    for other in (notion, PureDP(0)):
        (claim,) = operations.composed(
            [[tightest(notion, p, q)], [tightest(other, r, s)]], replaces=True
        )
        assert holds(claim, np.outer(p, r).ravel(), np.outer(q, s).ravel())
