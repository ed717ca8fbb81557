import numpy as np
import numpyro
import pytest
from scipy import stats
from scipy.special import softmax

from auditor import AuditError, check
from auditor.audits.study import repeated
from auditor.models.grid_thresholds import grid_threshold, ramp_threshold, sampled_threshold

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def test_drawing_by_runs_is_the_exponential_mechanism_on_the_whole_grid():
    # With ties, points on the grid and at its ends, and points that are out of range.
    x = np.array([0, 0.25, 0.25, 0.3, 0.8, 1, -3, 7, np.nan])
    y = np.array([1, 0, 0, 1, 1, 0, 1, 0, 1])
    grid, runs = np.arange(9) / 8, 20_000
    chances = softmax([-np.sum((x >= threshold) != y) / 2 for threshold in grid])
    drawn = repeated(lambda _: grid_threshold(x, y, bits=3))(np.zeros(runs))
    assert stats.chisquare(np.sum(drawn == grid[:, None], axis=1), runs * chances).pvalue > 1e-4


@pytest.mark.parametrize("model", [ramp_threshold, sampled_threshold])
def test_the_listed_learners_come_close_to_their_claims(model):
    for result in check(model).results:
        assert result.verdict == "not_refuted"
        assert result.lower >= 0.95 * result.claimed


@pytest.mark.parametrize(
    ("model", "params", "message"),
    [(grid_threshold, {"bits": 60}, "at most 52"), (sampled_threshold, {"groups": 5}, "equal")],
)
def test_bad_input_is_refused(model, params, message):
    with pytest.raises(AuditError, match=message):
        numpyro.handlers.seed(model, 0)(np.zeros(12), np.zeros(12), **params)
