"""`calibrate` finds the value at which mathematics says that a claim is just met."""

import json

import numpyro.distributions as dist
import pytest
from support import UNIT, laplace, normal

from auditor import ApproxDP, AuditError, GaussianDP, PureDP, black_box, calibrate, mechanism

pytestmark = pytest.mark.usefixtures("unoptimised")
# This is the least σ for ε = 1 and δ = 1e-5, by Balle and Wang's analytic calibration.
SIGMA = 3.7306316
QUICK = {"samples": 4000}


@mechanism(
    claim=ApproxDP(1, 1e-5),
    data=UNIT,
    population=dist.Uniform(),
    loss=lambda total, record: (total / 5 - record) ** 2,
)
def gaussian(data, sigma=1):
    return data.sum() + normal(sigma)


def test_a_gaussian_gets_the_analytic_sigma_and_its_risk():
    found = calibrate(gaussian, "sigma", (0, 20), samples=30_000)
    assert SIGMA * (1 - 1e-6) <= found.proved_at == found.covered_at <= SIGMA * 1.001
    assert 0.9 * SIGMA < found.refuted_at < SIGMA
    assert found.risk.lower <= (1 + 1 / 5) / 12 + (found.proved_at / 5) ** 2 <= found.risk.upper
    assert "sigma = 0 cannot be audited" in str(found)


def test_a_black_box_is_covered_and_not_proved():
    @black_box(claim=PureDP(1), data=UNIT)
    def clipped(data, rng, clip=1.0):
        return data.clip(0, clip).sum() + rng.laplace(0, 0.4)

    found = calibrate(clipped, "clip", (0.1, 1), samples=500)
    assert (found.proved_at, found.covered_at) == (None, pytest.approx(0.4, rel=1e-3))


def test_a_count_is_calibrated_in_whole_numbers():
    @mechanism(claim=GaussianDP(1), data=UNIT)
    def repeated(data, times=3):
        return data.sum() + normal(3.1, (times,))

    assert calibrate(repeated, "times", (1, 40), **QUICK).proved_at == 9


def test_a_loss_that_is_not_monotone_is_said_to_be_so():
    @mechanism(claim=PureDP(1), data=UNIT)
    def bump(data, place=1.0):
        return data.sum() + laplace(2 - (place - 2) ** 2 / 3)

    found = calibrate(bump, "place", (0, 4), samples=500)
    assert found.proved_at == pytest.approx(2 - 3**0.5, abs=1e-3)
    assert not found.is_monotone
    assert "not monotone" in str(found)


def test_the_command_says_that_the_claim_is_met_nowhere(write, dpaudit, tmp_path):
    write("""
        @mechanism(claim=PureDP(1), data=Records(Real(0, 1), 5))
        def total(data, scale=1.0):
            return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, scale))
    """)
    options = "--parameter", "scale", "--between", "0.1", "0.5", "--samples", "20000"
    run = dpaudit("calibrate", "mechanism.py", *options, "--json", "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert (run.returncode, run.stderr) == (1, "")
    assert "met nowhere" in run.stdout
    values = [
        found[name] for name in ("format", "parameter", "proved_at", "covered_at", "refuted_at")
    ]
    assert values == [1, "scale", None, None, 0.5]
    assert "Traceback" not in dpaudit("replay", "found.json").stderr


@pytest.mark.parametrize(
    ("arguments", "options", "says"),
    [
        (("sigm", (1, 2)), {}, "Did you mean sigma"),
        (("sigma", (1, 1)), {}, "two different, finite ends"),
        (("sigma", 3), {}, "between must be two numbers"),
        (("sigma", (1, 2)), {"params": {"sigma": 1}}, "both set and calibrated"),
        (("sigma", (-2, -1)), {}, "invalid scale"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, says):
    with pytest.raises(AuditError, match=says):
        calibrate(gaussian, *arguments, **options)
