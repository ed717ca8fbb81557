"""Thresholdout, the reusable holdout (Dwork, Feldman, Hardt, Pitassi, Reingold and Roth 2015)."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from auditor import AuditError, PureDP, Real, Records, mechanism
from auditor.spec.arguments import positive_number, real_number, whole_number

# The noisy threshold, and how much of the budget is spent.
State = tuple[Array, Array]


def epsilon_of(budget: int, sigma: float, n: int) -> float:
    """Each unit of budget costs 1/(σn) to find a query that overfits, and as much to answer it."""
    return 2 * whole_number("budget", budget, 1) / (positive_number("sigma", sigma) * n)


class ReusableHoldout:
    """Answers rounds of queries inside a NumPyro model. A round may depend on earlier answers.

    A query gets its mean on the training set, unless the holdout's differs by more than a noisy
    `threshold`. Then it gets the holdout's, with Laplace noise of scale `sigma`, which spends one
    unit of the `budget`.

    Guarantee: `epsilon_of(budget, sigma, n)`-DP for all rounds together, when one of the holdout's
    n records is replaced. The training set is not protected.
    """

    def __init__(self, threshold: float, sigma: float, budget: float) -> None:
        self._threshold = real_number("threshold", threshold)
        self._sigma = positive_number("sigma", sigma)
        self._budget = budget if budget == math.inf else whole_number("budget", budget, 1)
        self._rounds = 0
        self._state: State = self._noisy_threshold("threshold"), jnp.array(0)

    @property
    def spent(self) -> Array:
        return self._state[1]

    def ask(self, holdout: Array, training: Array) -> Array:
        """The mean of each query, or NaN once the budget is spent.

        Both arguments have a row for each record, and a column for each query. Values are held to
        [0, 1], and NaN counts as 0.
        """
        shapes = jnp.shape(holdout), jnp.shape(training)
        if any(len(shape) != 2 or 0 in shape for shape in shapes) or shapes[0][1] != shapes[1][1]:
            raise AuditError(
                f"the holdout has shape {shapes[0]} and the training set {shapes[1]}. "
                "Give both a row for each record, and a column for each query."
            )
        self._rounds += 1
        with numpyro.handlers.scope(prefix=f"round {self._rounds}"):
            self._state, answers = scan(
                self._step, self._state, (_means(holdout), _means(training))
            )
        return answers

    def _step(self, state: State, means: tuple[Array, Array]) -> tuple[State, Array]:
        (threshold, spent), (holdout, training) = state, means
        is_open = spent < self._budget
        overfits = is_open & (jnp.abs(holdout - training) > threshold + self._noise("test", 4))
        answer = jnp.where(overfits, holdout + self._noise("answer", 1), training)
        threshold = jnp.where(overfits, self._noisy_threshold("redrawn"), threshold)
        return (threshold, spent + overfits), jnp.where(is_open, answer, jnp.nan)

    def _noisy_threshold(self, name: str) -> Array:
        return self._threshold + self._noise(name, 2)

    def _noise(self, name: str, multiple: float) -> Array:
        return numpyro.sample(name, dist.Laplace(0.0, multiple * self._sigma))


def _means(values: Array) -> Array:
    return jnp.nan_to_num(jnp.asarray(values, float)).clip(0, 1).mean(axis=0)


def query_values(n: int = 10, queries: int = 6) -> Records:
    """A record is its value under each query, so that the audit ranges over the queries too."""
    return Records(Real(0, 1, shape=(queries,)), n)


audited_as_thresholdout = mechanism(
    claim=lambda budget, sigma, n: PureDP(epsilon_of(budget, sigma, n)),
    data=query_values,
    public=lambda queries: query_values(1, queries),
)


@audited_as_thresholdout
def thresholdout(
    holdout: Array, public: Array, threshold: float = 0.2, sigma: float = 0.2, budget: int = 1
) -> Array:
    """Answers from the public training set, unless the holdout disagrees with it."""
    return ReusableHoldout(threshold, sigma, budget).ask(holdout, public)
