"""Bayesian logistic regression, written as it would be for `numpyro.infer.MCMC`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, OnAverageKL, Real, Records, mechanism


def labelled_point(features: int) -> dict[str, Array]:
    x = numpyro.sample("x", dist.Uniform(-1.0, 1.0), sample_shape=(features,))
    return {
        "X": x,
        "y": numpyro.sample("y", dist.Bernoulli(logits=x @ jnp.linspace(-1, 1, features))),
    }


def log_loss(release: dict[str, Array], record: dict[str, Array]) -> Array:
    return -dist.Bernoulli(logits=record["X"] @ release["weights"]).log_prob(record["y"])


@mechanism(
    # A regular posterior's on-average KL tends to its number of weights over n, times gamma.
    claim=lambda gamma, features, n: OnAverageKL(1.1 * gamma * features / n),
    data=lambda features=10, n=200: Records({"X": Real(-1, 1, (features,)), "y": Integer(0, 1)}, n),
    population=labelled_point,
    loss=log_loss,
    release="weights",
)
def logistic_regression(X: Array, y: Array | None = None, gamma: float = 1.0) -> Array:
    """One draw of the weights, with the likelihood tempered by gamma."""
    weights = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([X.shape[1]]).to_event(1))
    with numpyro.plate("records", len(X)), numpyro.handlers.scale(scale=gamma):
        return numpyro.sample("y", dist.Bernoulli(logits=X @ weights), obs=y)
