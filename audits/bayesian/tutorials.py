"""Tutorial models that need NUTS or a fine grid, each on a simulated population.

Where the loss is the negative log likelihood, on-average KL must equal the gap.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import sample

from auditor import Integer, Real, Records, mechanism

_CORRELATIONS = ((1.0, 0.5, 0.2), (0.5, 1.0, 0.3), (0.2, 0.3, 1.0))


def _surprise(law: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda fit, record: -law(fit, record["x"]).log_prob(record["y"])


def _sparse_record() -> Any:
    x = sample("x", dist.Uniform(-2, 2).expand([8]))
    return {"x": x, "y": jnp.clip(sample("y", dist.Normal(2 * x[0] - x[1])), -12, 12)}


def _linear(fit: Any, x: Any) -> Any:
    return dist.Normal(x @ fit["weights"], fit["noise"])


@mechanism(
    data=Records({"x": Real(-2, 2, (8,)), "y": Real(-12, 12)}, n=40),
    population=_sparse_record,
    release=["weights", "noise"],
    loss=_surprise(_linear),
)
def horseshoe(x: Any, y: Any = None) -> None:
    scales = sample("global", dist.HalfCauchy()) * sample("local", dist.HalfCauchy().expand([8]))
    weights = numpyro.deterministic("weights", scales * sample("z", dist.Normal().expand([8])))
    sample(
        "y", _linear({"weights": weights, "noise": sample("noise", dist.HalfNormal(2))}, x), obs=y
    )


def _counts(fit: Any, x: Any) -> Any:
    return dist.NegativeBinomial2(jnp.exp(fit["level"] + x @ fit["weights"]), fit["shape"])


def _count_record() -> Any:
    x = sample("x", dist.Uniform(-1, 1).expand([3]))
    truth = {"level": 1.0, "weights": jnp.array([0.7, -0.3, 0.0]), "shape": 3.0}
    return {"x": x, "y": jnp.minimum(sample("y", _counts(truth, x)), 100)}


@mechanism(
    data=Records({"x": Real(-1, 1, (3,)), "y": Integer(0, 100)}, n=60),
    population=_count_record,
    loss=_surprise(_counts),
)
def negative_binomial(x: Any, y: Any = None) -> None:
    priors = dist.Normal(0, 2), dist.Normal().expand([3]), dist.Exponential(0.2)
    fit = {
        k: sample(k, prior) for k, prior in zip(("level", "weights", "shape"), priors, strict=True)
    }
    sample("y", _counts(fit, x), obs=y)


def _vectors(fit: Any) -> Any:
    return dist.MultivariateNormal(fit["mean"], scale_tril=fit["scales"][:, None] * fit["root"])


def _vector_record() -> Any:
    return jnp.clip(sample("v", dist.MultivariateNormal(0, jnp.array(_CORRELATIONS))), -6, 6)


@mechanism(
    data=Records(Real(-6, 6, (3,)), n=40),
    population=_vector_record,
    loss=lambda fit, record: -_vectors(fit).log_prob(record),
)
def lkj(data: Any) -> None:
    fit = {
        "mean": sample("mean", dist.Normal(0, 2).expand([3])),
        "scales": sample("scales", dist.HalfCauchy().expand([3])),
        "root": sample("root", dist.LKJCholesky(3, 2.0)),
    }
    sample("data", _vectors(fit), obs=data)


def _curve_record() -> Any:
    x = sample("x", dist.Uniform(-2, 2))
    return {"x": x, "y": jnp.clip(sample("y", dist.Normal(jnp.sin(2 * x), 0.3)), -3, 3)}


def _on_curves(n: int, law: Callable[[Any, Any], Any]) -> Any:
    records = Records({"x": Real(-2, 2), "y": Real(-3, 3)}, n=n)
    return mechanism(data=records, population=_curve_record, loss=_surprise(law))


@_on_curves(20, lambda fit, x: dist.Normal(0, jnp.sqrt(fit["variance"] + fit["noise"])))
def gaussian_process(x: Any, y: Any = None) -> None:
    """Release the kernel's parameters. The loss is that of a point alone, so the gap differs."""
    variance, length = (sample(name, dist.LogNormal()) for name in ("variance", "length"))
    kernel = variance * jnp.exp(-(((x[:, None] - x) / length) ** 2) / 2)
    kernel += (sample("noise", dist.LogNormal(-1)) + 1e-6) * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(0, kernel), obs=y)


def _network(fit: Any, x: Any) -> Any:
    hidden = jnp.tanh(x[..., None] * fit["inner"] + fit["shifts"])
    return dist.Normal(hidden @ fit["outer"] + fit["level"], fit["noise"])


@_on_curves(30, _network)
def neural_network(x: Any, y: Any = None) -> None:
    fit = {name: sample(name, dist.Normal().expand([5])) for name in ("inner", "shifts", "outer")}
    fit |= {"level": sample("level", dist.Normal()), "noise": sample("noise", dist.HalfNormal())}
    sample("y", _network(fit, x), obs=y)


def _two_clusters(means: Any) -> Any:
    return dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), dist.Normal(means))


@mechanism(
    data=Records(Real(-8, 8), n=40),
    population=lambda: jnp.clip(sample("x", _two_clusters(jnp.array([-3.0, 3.0]))), -8, 8),
    loss=lambda means, record: -_two_clusters(means).log_prob(record),
)
def mixture(data: Any) -> Any:
    means = sample("means", dist.Normal(0, 5).expand([2]))
    sample("data", _two_clusters(means), obs=data)
    return jnp.sort(means)
