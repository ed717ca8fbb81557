"""Private variational inference that protects half of what it releases."""

from jax import Array

from auditor import ApproxDP, mechanism
from auditor.models.learners.dp_sgd import LEARNING_RATE, Training, up_to_n_points
from auditor.models.learners.private_vi import CLIP, fit


@mechanism(claim=lambda epsilon, delta: ApproxDP(epsilon, delta), data=up_to_n_points)
def noises_only_the_means(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    sampling_rate: float = 0.2,
    n: int = 20,
    every_step: bool = False,
) -> dict[str, Array]:
    """Adds noise of the weights' shape, as DP-SGD does, so the scales' gradients get none."""
    run = Training(x, y, epsilon, delta, steps, sampling_rate, n, CLIP)

    def add_noise(total: Array) -> Array:
        return total.at[: run.records.shape[1]].add(run.noise())

    return fit(run, add_noise, every_step, LEARNING_RATE)
