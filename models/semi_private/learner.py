"""The general learner: a cover from the public points, then the exponential mechanism over it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import AuditError, Integer, PureDP, Records, mechanism
from auditor.models.semi_private.cover import Cover, HypothesisClass, cover, in_batches
from auditor.spec.arguments import positive_number


def learn(family: HypothesisClass, x: Array, y: Array, public: Array, epsilon: float) -> Array:
    """A hypothesis, from private points `x` with labels `y`, and unlabelled `public` points.

    Guarantee: epsilon-DP when a private record is replaced, for every public sample. For VC
    dimension d, about d/α public points and d/α² + d/(αε) private ones, up to logarithms, give an
    excess error of α. Assumes, for accuracy alone: both samples come from one population.
    Source: Alon, Bassily and Moran (2019).
    """
    penalty = positive_number("epsilon", epsilon) / 2
    x, y = family.points("x", x), jnp.asarray(y)
    if y.shape != x.shape[:1]:
        raise AuditError(f"y has shape {y.shape}. Give it a label for each of x's {len(x)} points.")
    return choose(family, cover(family, public), x, y, penalty)


def choose(family: HypothesisClass, among: Cover, x: Array, y: Array, penalty: float) -> Array:
    """Each mistake lowers a hypothesis's log-probability by `penalty`."""
    scores = -penalty * mistakes(family, among.hypotheses, x, y)
    return among.hypotheses[draw_index("choice", jnp.where(among.is_kept, scores, -jnp.inf))]


def draw_index(name: str, logits: Array) -> Array:
    """Some logits may be −∞, which NumPyro's validation would reject outside `jit`."""
    return numpyro.sample(name, dist.Categorical(logits=logits, validate_args=False))


def mistakes(family: HypothesisClass, hypotheses: Array, x: Array, y: Array) -> Array:
    """How many each hypothesis makes. Labels may be 0 and 1, or -1 and 1."""
    return in_batches(
        lambda h: jnp.sum(family.labels(h, x) != (y > 0), dtype=jnp.int32), hypotheses, len(x)
    )


def best_fit(family: HypothesisClass, x: Array, y: Array) -> Array:
    """Empirical risk minimisation over the whole class. It is not private."""
    hypotheses = family.candidates(x)
    return hypotheses[jnp.argmin(mistakes(family, hypotheses, x, y))]


def semi_private(family: HypothesisClass, population: Any = None) -> Callable[[Any], Any]:
    """`@mechanism` for `model(x, y, public, epsilon)`, with parameters `n` and `n_public`."""
    return mechanism(
        claim=lambda epsilon: PureDP(epsilon),
        data=lambda n=20: Records({"x": family.point, "y": Integer(0, 1)}, n),
        public=lambda n_public=4: Records(family.point, n_public),
        population=population,
        loss=family.misclassified,
        erm=jax.jit(lambda data: best_fit(family, data["x"], data["y"])),
    )


def noisy_labels(family: HypothesisClass, target: Any) -> Callable[..., dict[str, Array]]:
    """A population: uniform on the unit cube, with a share `noise` of the target's labels wrong."""

    def record(noise: float = 0.1) -> dict[str, Array]:
        x = numpyro.sample("x", dist.Uniform().expand(family.shape))
        is_flipped = numpyro.sample("is_flipped", dist.Bernoulli(noise))
        return {"x": x, "y": family.predict(jnp.asarray(target), x) ^ is_flipped}

    return record
