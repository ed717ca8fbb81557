"""Three textbook analyses of real data, two of them also with their groups integrated by hand.

crime.csv holds three standardised columns of the US Statistical Abstract for 2009, as statsmodels
distributes them. The schools are from Rubin (1981), and the batters from Efron and Morris (1975).
"""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import sample

from auditor import Integer, Real, Records, Table, mechanism

_STATES = Table("crime.csv")
_SCHOOLS = Table(
    {"effect": [28, 8, -3, 7, -1, 1, 18, 12], "error": [15, 10, 16, 11, 9, 11, 10, 18]}
)
_BATTERS = Table({"hits": [18, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7]})
_AT_BATS = 45

_on_schools = mechanism(
    data=Records({"effect": Real(-30, 50), "error": Real(9, 18)}, n=8),
    population=_SCHOOLS,
    dataset=_SCHOOLS,
    release=["mean", "spread"],
)
_on_batters = mechanism(
    data=Records(Integer(0, _AT_BATS), n=18),
    population=_BATTERS,
    dataset=_BATTERS,
    release=["mean", "concentration"],
)


def _murder_rate(fit: Any, poverty: Any, single: Any) -> Any:
    line = fit["level"] + fit["poverty"] * poverty + fit["single"] * single
    return dist.Normal(line, fit["noise"])


@mechanism(
    data=Records(dict.fromkeys(("poverty", "single", "murder"), Real(-6, 6)), n=51),
    population=_STATES,
    dataset=_STATES,
    loss=lambda fit, x: -_murder_rate(fit, x["poverty"], x["single"]).log_prob(x["murder"]),
)
def crime(poverty: Any, single: Any, murder: Any = None) -> None:
    """Regress each state's murder rate on poverty and single parenthood."""
    scales = {"level": 0.2, "poverty": 0.5, "single": 0.5}
    fit = {name: sample(name, dist.Normal(0, scale)) for name, scale in scales.items()}
    fit["noise"] = sample("noise", dist.Exponential(1.0))
    sample("murder", _murder_rate(fit, poverty, single), obs=murder)


def _over_schools() -> tuple[Any, Any]:
    return sample("mean", dist.Normal(0, 5)), sample("spread", dist.HalfCauchy(5))


@_on_schools
def centred_schools(error: Any, effect: Any = None) -> None:
    mean, spread = _over_schools()
    with numpyro.plate("schools", len(error)):
        sample("effect", dist.Normal(sample("own", dist.Normal(mean, spread)), error), obs=effect)


@_on_schools
def non_centred_schools(error: Any, effect: Any = None) -> None:
    mean, spread = _over_schools()
    with numpyro.plate("schools", len(error)):
        sample(
            "effect", dist.Normal(mean + spread * sample("own", dist.Normal()), error), obs=effect
        )


@_on_schools
def schools_by_hand(error: Any, effect: Any = None) -> None:
    mean, spread = _over_schools()
    sample("effect", dist.Normal(mean, jnp.hypot(spread, error)), obs=effect)


def _over_batters() -> tuple[Any, Any]:
    mean, size = sample("mean", dist.Uniform()), sample("concentration", dist.Pareto(1, 1.5))
    return mean * size, (1 - mean) * size


@_on_batters
def baseball(hits: Any) -> None:
    skills = dist.Beta(*_over_batters())
    with numpyro.plate("batters", len(hits)):
        sample("hits", dist.Binomial(_AT_BATS, sample("skill", skills)), obs=hits)


@_on_batters
def baseball_by_hand(hits: Any) -> None:
    sample("hits", dist.BetaBinomial(*_over_batters(), _AT_BATS), obs=hits)
