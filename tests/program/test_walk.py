"""The forward walk reaches each loop's fixed point, and concludes nothing where it has no rule."""

import jax
import jax.numpy as jnp
import pytest
from support import laplace, runner_of

from auditor.program.flow import Flow, analyse
from auditor.program.walk import Analysis

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def released_flows(model):
    program = runner_of(model).typical_program
    flows = analyse(program, lambda draw, _: Flow.LINEAR)
    return [flows[var] for var in program.release]


def test_a_value_that_takes_several_passes_to_reach_a_carry_is_found():
    def model(data):
        def shifted(state, _):
            return (state[1], state[2], data[0]), state[0]

        (first, _, _), written = jax.lax.scan(shifted, (0.0, 0.0, 0.0), length=5)
        return first, written

    assert released_flows(model) == [Flow.DATA, Flow.DATA]


def test_a_product_that_is_linear_only_on_the_first_pass_is_not_called_linear():
    def model(data):
        noise = laplace()
        return jax.lax.scan(lambda factor, _: (noise, noise * factor), 1.0, length=2)[1]

    assert released_flows(model) == [Flow.LINEAR | Flow.NONLINEAR]


def test_an_inner_loop_is_walked_again_when_the_outer_state_changes():
    def model(data):
        def outer(state, record):
            return record, jax.lax.scan(lambda total, _: (total + state, None), 0.0, length=2)[0]

        return jax.lax.scan(outer, 0.0, data)[1]

    assert released_flows(model) == [Flow.DATA]


@pytest.mark.parametrize(
    "control",
    [
        lambda x: jax.lax.cond(True, jnp.negative, jnp.positive, x),
        lambda x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, -s[1]), (0, x))[1],
    ],
)
def test_noise_is_not_followed_through_a_cond_or_a_while(control):
    assert released_flows(lambda data: control(laplace())) == [Flow.NONLINEAR]


@pytest.mark.parametrize("enters_loops", [True, False])
def test_an_analysis_without_rules_concludes_nothing(enters_loops):
    def model(data):
        return laplace(), -data, jax.lax.scan(lambda total, x: (total + x, total), 0.0, data)

    program, analysis = runner_of(model).typical_program, Analysis({}, "input")
    analysis.unknown, analysis.enters_loops = "unknown", enters_loops
    values = analysis.walk(program.steps)
    assert [values[var] for var in program.release] == ["unknown"] * 4
