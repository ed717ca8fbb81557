"""Defines the distributions whose densities are trusted.

Each is drawn here from uniform noise, with the law of NumPyro's own sampler, and has a density
that is exactly zero where the sampler cannot go. NumPyro's `log_prob` clamps probabilities and
ignores supports, which would hide a leak or invent one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import erfinv, gammaln, logit, xlogy

from auditor.core.releases import LARGE_INTEGER

Params = Sequence[Array]
Shape = tuple[int, ...]

_LEAST_UNIFORM = 2.0**-54  # Quantile functions are infinite at 0.
_WIDEST_RANGE = 2**24
# With fewer trials NumPyro draws a Binomial by inversion, which is exact.
_LEAST_REJECTION_TRIALS = 20
_JUST_ABOVE_MINUS_TWO = np.nextafter(-2.0, 0.0)
_LOC_SCALE = ("loc", "scale")


def key_from(uniforms: Array) -> Array:
    return jax.random.wrap_key_data((uniforms * 2**32).astype(jnp.uint32), impl="threefry2x32")


def _keep(uniforms: np.ndarray) -> None:
    pass


def _to_exponential(uniforms: np.ndarray) -> None:
    np.subtract(1, uniforms, out=uniforms)
    np.log(uniforms, out=uniforms)
    np.negative(uniforms, out=uniforms)


def _to_laplace(uniforms: np.ndarray) -> None:
    uniforms -= 0.5
    sizes = np.abs(uniforms)
    sizes *= _JUST_ABOVE_MINUS_TWO  # This keeps the logarithm finite, without a pass to clip.
    sizes += 1
    np.log(sizes, out=sizes)
    np.copysign(sizes, uniforms, out=uniforms)


@dataclass(frozen=True)
class Family(ABC):
    """A family gives one of NumPyro's distributions a sampler from uniforms, and a density."""

    distribution: Any
    parameters: tuple[str, ...]
    # This turns uniforms into the noise that `sample` takes, in place. NumPy's logarithm is ten
    # times as fast as XLA's on a CPU, so that step is done before the compiled run.
    prepare: Callable[[np.ndarray], None] = field(default=_keep, kw_only=True)

    # The draw costs less than a uniform from NumPy, so its uniforms are made in the compiled run.
    is_cheap: ClassVar[bool] = False

    @property
    def is_discrete(self) -> bool:
        return bool(self.distribution.support.is_discrete)

    def distrust_reason(self, params: Sequence[Any]) -> str | None:
        """Say why this family may not describe NumPyro's draws, to follow a site's name."""
        kinds = map(jnp.result_type, params)
        if any(jnp.issubdtype(kind, jnp.floating) and kind.itemsize < 4 for kind in kinds):
            return "whose parameters in half precision make its draws visibly coarse"
        return None

    def caveat(self, outcomes: range | None) -> str | None:
        """Say how a site is audited, where NumPyro's sampler and density disagree."""
        return None

    def noise_shape(self, shape: Shape) -> Shape:
        """Give the shape of the noise behind one value of this shape."""
        return shape

    def prepared(self, uniforms: Array) -> Array:
        """Do what `prepare` does, inside a compiled run."""
        if self.prepare is _to_laplace:
            sizes = jnp.log1p(_JUST_ABOVE_MINUS_TWO * jnp.abs(uniforms - 0.5))
            return jnp.copysign(sizes, uniforms - 0.5)
        assert self.prepare in (_keep, _to_exponential)
        return -jnp.log1p(-uniforms) if self.prepare is _to_exponential else uniforms

    def median_noise(self, shape: Shape) -> np.ndarray:
        noise = np.full(shape, 0.5).reshape(-1)
        self.prepare(noise)
        return noise.reshape(shape)

    @abstractmethod
    def sample(self, params: Params, noise: Array, shape: Shape) -> Array: ...

    def log_density(self, params: Params, value: Array) -> Array:
        built = self._built(params)
        return jnp.where(built.support(value), built.log_prob(value), -jnp.inf)

    def is_valid(self, params: Params) -> Array:
        constraints = self.distribution.arg_constraints
        checks = [
            constraints[name](x).all() for name, x in zip(self.parameters, params, strict=True)
        ]
        return jnp.stack(checks).all()

    def _built(self, params: Params) -> Any:
        named = dict(zip(self.parameters, params, strict=True))
        return self.distribution(**named, validate_args=False)


@dataclass(frozen=True)
class Shiftable(Family):
    """This noise has an unbounded support, so a shift can move it without often leaving that."""

    @property
    def is_one_sided(self) -> bool:
        return not isinstance(self.distribution.support, type(dist.constraints.real))

    def spread(self, params: Params) -> Array:
        """Estimate how far a value can move before its density changes much."""
        if "scale" in self.parameters:
            return params[self.parameters.index("scale")]
        return jnp.sqrt(self._built(params).variance)

    def location(self, params: Params) -> Array | float:
        return params[self.parameters.index("loc")] if "loc" in self.parameters else 0.0

    def scale(self, params: Params) -> Array:
        return self.spread(params)

    def standardised(self, params: Params, move: Array) -> Array:
        """Convert a move of the value into a move of the standard noise behind it."""
        return move / self.scale(params)


@dataclass(frozen=True)
class LocationScale(Shiftable):
    """A draw is `loc + scale * z`, for a standard z."""

    standard: Callable[[Array], Array]
    # This is its name in `stats.standard_laws`.
    law: str

    def affine(self, params: Params, standard: Array) -> Array:
        return params[0] + params[1] * standard

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        return self.affine(params, self.standard(noise))


@dataclass(frozen=True)
class _MultivariateNormal(LocationScale):
    @property
    def is_one_sided(self) -> bool:
        return False

    def affine(self, params: Params, standard: Array) -> Array:
        return params[0] + (params[1] @ standard[..., None])[..., 0]

    def spread(self, params: Params) -> Array:
        return jnp.linalg.norm(params[1], axis=-1)

    def standardised(self, params: Params, move: Array) -> Array:
        return jnp.linalg.solve(params[1], move[..., None])[..., 0]


@dataclass(frozen=True)
class Memoryless(Shiftable):
    """A draw is exponential or geometric, and is a function of one standard exponential."""

    transform: Callable[[Array, Array], Array]

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        return self.transform(params[0], noise)

    def scale(self, params: Params) -> Array:
        """Give the distance over which the density falls by a factor of e."""
        at_one, at_two = (self.log_density(params, jnp.asarray(value)) for value in (1, 2))
        return 1 / (at_one - at_two)


@dataclass(frozen=True)
class _ByKey(Family):
    """A library's sampler draws this family, since it has no quick quantile function."""

    def noise_shape(self, shape: Shape) -> Shape:
        return (2,)

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        return self._built(params).expand(shape).sample(key_from(noise))


@dataclass(frozen=True)
class _ShiftableByKey(_ByKey, Shiftable):
    pass


@dataclass(frozen=True)
class _Uniform(Family):
    is_cheap = True

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        return params[0] + jnp.maximum(params[1] - params[0], 0) * noise

    def is_valid(self, params: Params) -> Array:
        return jnp.all(params[0] < params[1])


@dataclass(frozen=True)
class Finite(Family):
    """This distribution is on consecutive whole numbers, few enough to list."""

    @property
    def is_discrete(self) -> bool:
        return True

    @abstractmethod
    def outcomes(self, params: Sequence[Any]) -> range | None:
        """Give the values that a draw can take, if they are known before the model runs."""

    @abstractmethod
    def log_mass(self, params: Params, value: Array, rounding: float) -> Array:
        """Give the log mass, rounded up to cover parameters that are off by `rounding`."""

    def log_density(self, params: Params, value: Array) -> Array:
        return self.log_mass(params, value, 0.0)


def _is_probability(probs: Array) -> Array:
    return jnp.all((probs >= 0) & (probs <= 1))


def _known_range(low: Any, high: Any) -> range | None:
    if any(isinstance(bound, jax.core.Tracer) or np.size(bound) == 0 for bound in (low, high)):
        return None
    return range(int(np.min(low)), int(np.max(high)) + 1)


def _finite_size(logits: Array) -> Array:
    return jnp.where(jnp.isfinite(logits), jnp.abs(logits), 0.0)


@dataclass(frozen=True)
class _Bernoulli(Finite):
    is_cheap = True

    def outcomes(self, params: Sequence[Any]) -> range:
        return range(2)

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        return noise < self._built(params).probs

    def log_mass(self, params: Params, value: Array, rounding: float) -> Array:
        (x,) = params
        if self.parameters == ("logits",):
            return jax.nn.log_sigmoid(jnp.where(value == 1, x, -x)) + rounding * _finite_size(x)
        return jnp.log(jnp.where(value == 1, x, 1 - x) + rounding)

    def is_valid(self, params: Params) -> Array:
        return _is_probability(self._built(params).probs)


@dataclass(frozen=True)
class _Categorical(Finite):
    def outcomes(self, params: Sequence[Any]) -> range:
        return range(np.shape(params[0])[-1])

    def _log_masses(self, params: Params, rounding: float) -> Array:
        (x,) = params
        if self.parameters == ("logits",):
            return jax.nn.log_softmax(x) + rounding * _finite_size(x).max(-1, keepdims=True)
        return jnp.log(x / x.sum(-1, keepdims=True) + rounding)

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        (x,) = params
        weights = jax.nn.softmax(x) if self.parameters == ("logits",) else x
        totals = jnp.cumsum(weights, axis=-1)
        edges = totals[..., :-1] / totals[..., -1:]
        if edges.ndim == 1 and edges.size > 32:
            index = jnp.searchsorted(edges, noise, "right").astype(int)
        else:
            index = (edges <= noise[..., None]).sum(-1)
        if self.parameters == ("logits",):  # NumPyro takes an argmax, which NaN or +inf wins.
            return jnp.where(jnp.isnan(totals[..., -1]), jnp.argmax(x, -1), index)
        return index

    def log_mass(self, params: Params, value: Array, rounding: float) -> Array:
        masses = self._log_masses(params, rounding)
        masses = masses.reshape((1,) * (value.ndim + 1 - masses.ndim) + masses.shape)
        return jnp.take_along_axis(masses, value[..., None].astype(int), -1)[..., 0]

    def is_valid(self, params: Params) -> Array:
        return ~jnp.isnan(self._log_masses(params, 0.0)).any()


@dataclass(frozen=True)
class _DiscreteUniform(Finite):
    def outcomes(self, params: Sequence[Any]) -> range | None:
        return _known_range(*params)

    def distrust_reason(self, params: Sequence[Any]) -> str | None:
        """Doubt a wide range too, where one float would not give each value the same chance."""
        outcomes = self.outcomes(params)
        if outcomes is None:
            return "whose range is not known before the model runs"
        if max(-outcomes.start, outcomes.stop) > LARGE_INTEGER or len(outcomes) > _WIDEST_RANGE:
            return "whose range is too wide to draw through a float"
        return super().distrust_reason(params)

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        low, high = map(jnp.trunc, params)
        return low + jnp.floor(noise * jnp.maximum(high - low + 1, 1))

    def log_mass(self, params: Params, value: Array, rounding: float) -> Array:
        low, high = params
        return jnp.where((low <= value) & (value <= high), -jnp.log(high - low + 1), -jnp.inf)

    def is_valid(self, params: Params) -> Array:
        low, high = params
        return jnp.all((low <= high) & (low % 1 == 0) & (high % 1 == 0))


@dataclass(frozen=True)
class _Binomial(_ByKey, Finite):
    def outcomes(self, params: Sequence[Any]) -> range | None:
        return _known_range(0, params[1])

    def caveat(self, outcomes: range | None) -> str | None:
        if outcomes is not None and outcomes[-1] < _LEAST_REJECTION_TRIALS:
            return None
        return (
            "was audited with the exact Binomial law, which is NumPyro's log_prob. NumPyro's own "
            "sampler is slightly off that law once n·min(p, 1 − p) reaches 10"
        )

    def sample(self, params: Params, noise: Array, shape: Shape) -> Array:
        return jax.random.binomial(key_from(noise), params[1], params[0].clip(0, 1), shape)

    def log_mass(self, params: Params, value: Array, rounding: float) -> Array:
        (p, n), k = params, value.astype(float)
        ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
        mass = ways + xlogy(k, p + rounding) + xlogy(n - k, 1 - p + rounding)
        return jnp.where(k <= n, mass, -jnp.inf)

    def is_valid(self, params: Params) -> Array:
        return _is_probability(params[0]) & jnp.all((params[1] >= 0) & (params[1] % 1 == 0))


def _normal_quantile(u: Array) -> Array:
    return np.sqrt(2) * erfinv(2 * _inside(u) - 1)


def _inside(uniforms: Array) -> Array:
    return jnp.maximum(uniforms, _LEAST_UNIFORM)


def _geometric(probs: Array, exponential: Array) -> Array:
    return jnp.floor(exponential / -jnp.log1p(-probs))


def _geometric_by_logits(logits: Array, exponential: Array) -> Array:
    return jnp.floor(exponential / jax.nn.softplus(logits))


FAMILIES: dict[type, Family] = {
    family.distribution: family
    for family in (
        LocationScale(dist.Normal, _LOC_SCALE, _normal_quantile, "normal"),
        LocationScale(dist.Laplace, _LOC_SCALE, jnp.asarray, "laplace", prepare=_to_laplace),
        LocationScale(dist.Logistic, _LOC_SCALE, lambda u: logit(_inside(u)), "logistic"),
        LocationScale(dist.Cauchy, _LOC_SCALE, lambda u: jnp.tan(np.pi * (u - 0.5)), "cauchy"),
        LocationScale(dist.Gumbel, _LOC_SCALE, lambda u: -jnp.log(-jnp.log(_inside(u))), "gumbel"),
        _MultivariateNormal(
            dist.MultivariateNormal, ("loc", "scale_tril"), _normal_quantile, "normal"
        ),
        Memoryless(
            dist.Exponential, ("rate",), lambda rate, noise: noise / rate, prepare=_to_exponential
        ),
        Memoryless(dist.GeometricProbs, ("probs",), _geometric, prepare=_to_exponential),
        Memoryless(
            dist.GeometricLogits, ("logits",), _geometric_by_logits, prepare=_to_exponential
        ),
        _ShiftableByKey(dist.Gamma, ("concentration", "rate")),
        _ShiftableByKey(dist.StudentT, ("df", "loc", "scale")),
        _Uniform(dist.Uniform, ("low", "high")),
        _Bernoulli(dist.BernoulliProbs, ("probs",)),
        _Bernoulli(dist.BernoulliLogits, ("logits",)),
        _Categorical(dist.CategoricalProbs, ("probs",)),
        _Categorical(dist.CategoricalLogits, ("logits",)),
        _DiscreteUniform(dist.DiscreteUniform, ("low", "high")),
        _Binomial(dist.BinomialProbs, ("probs", "total_count")),
    )
}


def is_gaussian(family: Family) -> bool:
    return isinstance(family, LocationScale) and family.law == "normal"


def unwrapped(distribution: Any) -> Any:
    """Strip the wrappers that only change a distribution's shape or mask its density."""
    wrappers = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution
    return unwrapped(distribution.base_dist) if type(distribution) in wrappers else distribution


def transformed_layers(distribution: Any) -> list[Any]:
    """List a distribution and those inside it, down to the base that it transforms, if any."""
    if isinstance(unwrapped(distribution), dist.TransformedDistribution):
        return [distribution, *transformed_layers(distribution.base_dist)]
    return [distribution]


def recognise(distribution: Any) -> tuple[Family, list[Any]] | None:
    """Find a law's family and parameters. A subclass may sample otherwise, and has none."""
    distribution = unwrapped(distribution)
    family = FAMILIES.get(type(distribution))
    if family is None:
        return None
    return family, [getattr(distribution, name) for name in family.parameters]
