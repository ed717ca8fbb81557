"""What cannot be audited is refused with its cause, its fix, and the user's own line."""

import re

import pytest

from auditor import AuditError, check
from auditor.engine.series import Audit
from auditor.options import Options
from auditor.spec.cases import expand
from auditor.spec.loading import load

HEAD = "@mechanism(claim=PureDP(1), data=Records(Real(0, 1), n=3))\ndef m(data):\n"
LAPLACE = 'numpyro.sample("x", dist.Laplace(data.sum(), 1.0))'


def refusal(path, **overrides):
    with pytest.raises(AuditError) as caught:
        Audit(expand(load(str(path)), overrides), Options(0, 0.9, 5000, None, "auto", 1)).run(
            keep_going=False
        )
    return str(caught.value)


@pytest.mark.parametrize(
    ("source", "line", "message"),
    [
        ("def broken(:", 3, "syntax error"),
        ("import no_such_package", 3, "no_such_package.*install"),
        ("x = 1\nraise KeyError('oops')", 4, "KeyError: 'oops'"),
        ("import sys\nsys.exit(0)", 4, "sys.exit"),
        ("claim = PureDP(-1)", 3, "epsilon is -1"),
        ("claim = PureDP(float('nan'))", 3, "NaN"),
        ("record = Real(1, 0)", 3, "reversed bounds.*Swap"),
        ("@mechanism\ndef m(data): pass", 3, "needs a claim and a domain"),
        ("@mechanism(data=Queries(1))\ndef m(data): pass", 3, "makes no claim"),
        ("@mechanism(claim=1.0, data=Queries(1))\ndef m(data): pass", 3, "claim must be a claim"),
        ("@mechanism(claim=PureDP(1), data=Real(0, 1))\ndef m(data): pass", 3, "must be a domain"),
        ("@mechanism(claim=PureDP(1), data=Queries(1))\ndef m(data, k): pass", 3, "k has no value"),
        (
            "@mechanism(claim=lambda eps: PureDP(eps), data=Queries(1))\n"
            "def m(data, epsilon=1): pass",
            3,
            "asks for eps.*Did you mean epsilon",
        ),
        (
            "@mechanism(claim=PureDP(1), data=Queries(1), sweep={'k': [1]})\ndef m(data): pass",
            3,
            "cannot sweep k",
        ),
        (
            "@mechanism(claim=PureDP(1), data=Queries(1), release='y')\ndef m(data):\n  " + LAPLACE,
            3,
            "no such site. Its sites are: x",
        ),
        (
            "@mechanism(claim=PureDP(1), data=Records(OneOf('a', 'b'), 1))\ndef m(data): return 1",
            3,
            "cannot take strings",
        ),
        (HEAD + "  pass", 3, "returns None and has no sites"),
        (HEAD + "  return undefined", 5, "NameError"),
        (HEAD + "  return data.reshape(7)", 5, "cannot reshape"),
        (HEAD + "  import sys\n  sys.exit(0)", 6, "sys.exit"),
        (HEAD + "  if data[0] > -1:\n    raise ValueError('always')", 6, "always"),
        (HEAD + "  return numpyro.sample('x', dist.Laplace(0.0, -1.0))", 5, "invalid scale"),
        (HEAD + "  return numpyro.sample('x', dist.Laplace(0.0, -jnp.exp(1.0)))", 5, "invalid"),
        (HEAD + "  return jnp.zeros(3_000_000)", 3, "limit is 2,000,000"),
        (HEAD + "  return numpyro.sample('x', dist.Normal().expand([10**8])).sum()", 3, "limit is"),
        (
            HEAD + "  return numpyro.sample('y', dist.Normal(" + LAPLACE + "), obs=data)",
            3,
            "returns its observed site 'y'.*release=",
        ),
        (HEAD + "  numpyro.sample('y', dist.Normal(), obs=data)", 3, "no latent site"),
        (
            HEAD + "  numpyro.factor('f', data[0] * numpyro.sample('k', dist.Poisson(1.0)))",
            5,
            "'k' is discrete, and its values cannot be listed",
        ),
        (
            HEAD + "  numpyro.factor('f', -" + LAPLACE + " ** 2)\n  if data[0] > 0: pass",
            6,
            "posterior model must compile.*jnp.where",
        ),
        (
            HEAD + "  numpyro.factor('f', -" + LAPLACE + " ** 2 * np.random.rand())",
            5,
            "numpy.random",
        ),
        (
            HEAD + "  numpyro.factor('f', -" + LAPLACE + " ** 2)\n"
            "  with numpyro.plate('p', 10, subsample_size=2): pass",
            6,
            "subsamples a plate",
        ),
        (
            HEAD
            + "  numpyro.sample('y', dist.Exponential(jnp.exp("
            + LAPLACE
            + ")), obs=data - 2)",
            3,
            "has no posterior",
        ),
        (
            HEAD + "  x = data.sum()\n  return x + np.random.laplace()",
            6,
            "numpy.random.*@black_box",
        ),
        (HEAD + "  return data.sum() + np.random.default_rng().laplace()", 5, "@black_box"),
        (
            "rng = np.random.default_rng()\n" + HEAD + "  return data[0] * (rng.random() < 1)",
            6,
            "@black_box",
        ),
        (
            "from random import gauss\n" + HEAD + "  return data.sum() + gauss(0, 1)",
            6,
            "@black_box",
        ),
        (
            "from scipy import stats\n" + HEAD + "  return data.sum() + stats.norm.rvs()",
            6,
            "@black_box",
        ),
        (
            "import os\n" + HEAD + "  return data + np.frombuffer(os.urandom(12), 'u4')",
            4,
            "@black_box",
        ),
        (HEAD + "  if data[0] > -1:\n    return data[0] + np.random.laplace()", 6, "@black_box"),
    ],
)
def test_the_message_has_the_cause_and_the_line(write, source, line, message):
    text = refusal(write(source))
    assert re.search(rf"mechanism\.py:{line}: .*{message}", text), text


def test_an_error_in_a_helper_file_points_there(write):
    write("def noise():\n  return np.random.laplace()", "noise_helper.py")
    text = refusal(
        write("from noise_helper import noise\n" + HEAD + "  return data.sum() + noise()")
    )
    assert "noise_helper.py:4" in text


def test_files_and_names_that_are_not_there(write, tmp_path):
    path = write(HEAD + "  return " + LAPLACE)
    assert f"no such file, folder or module. Did you mean {path}" in refusal(
        tmp_path / "mechansim.py"
    )
    assert "no such file" in refusal("auditor.models.nothing")
    assert "no mechanism is named other. Choose from: m." in refusal(f"{path}::other")
    assert "empty.py: no mechanism here" in refusal(write("", "empty.py"))


def test_a_parameter_that_cannot_be_set(write):
    path = write(
        "@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Queries(1))\n"
        "def m(data, epsilon=1): pass"
    )
    assert re.search(r":3: cannot set eps: .*Did you mean epsilon", refusal(path, eps=2))
    assert ":3: cannot set epsilon to 'big'" in refusal(path, epsilon="big")
    assert ":3: PureDP's epsilon is -2" in refusal(path, epsilon=-2)


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": 1},
        {"confidence": 95},
        {"samples": 0},
        {"time": -1},
        {"seed": -1},
        {"method": "guess"},
    ],
)
def test_an_option_out_of_range(options):
    from auditor.models.laplace import private_mean

    with pytest.raises(AuditError, match=f"{next(iter(options))} must"):
        check(private_mean, **options)


def test_a_method_that_does_not_apply_says_why():
    from auditor.models.noisy_max import noisy_max

    with pytest.raises(
        AuditError, match=r"exact method cannot audit noisy_max, because .* not all finite"
    ):
        check(noisy_max, method="exact")


def test_a_function_that_is_no_mechanism():
    with pytest.raises(AuditError, match="len is not a mechanism"):
        check(len)
