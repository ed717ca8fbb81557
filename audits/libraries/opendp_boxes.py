"""OpenDP. Each claim is what the measurement's own privacy map gives for one record."""

import numpy as np
import opendp.prelude as dp

from auditor import ZCDP, ApproxDP, OneOf, PureDP, Queries, Real, Records, black_box

dp.enable_features("contrib")

_NUMBER = dp.atom_domain(T=float, nan=False), dp.absolute_distance(T=float)
_NUMBERS = dp.vector_domain(dp.atom_domain(T=float, nan=False)), dp.symmetric_distance()
_TEN = dp.vector_domain(dp.atom_domain(bounds=(0.0, 1.0), nan=False), size=10), _NUMBERS[1]
_LABELS = dp.vector_domain(dp.atom_domain(T=str)), dp.symmetric_distance()
_LABELLED = Records(OneOf("a", "b", "c"), n=10, neighbours="add_remove")

_LAPLACE = _NUMBER >> dp.m.then_laplace(1.0)
_GAUSSIAN = _NUMBER >> dp.m.then_gaussian(1.0)
_MEAN = _TEN >> dp.t.then_mean() >> dp.m.then_laplace(0.1)
_QUANTILE = _NUMBERS >> dp.m.then_private_quantile(
    dp.max_divergence(), candidates=[0.0, 0.25, 0.5, 0.75, 1.0], alpha=0.5, scale=1.0
)
_HISTOGRAM = _LABELS >> dp.t.then_count_by_categories(["a", "b", "c"]) >> dp.m.then_laplace(1.0)
_THRESHOLDED = _LABELS >> dp.t.then_count_by() >> dp.m.then_laplace_threshold(1.0, 5)


@black_box(claim=PureDP(_LAPLACE.map(1.0)), data=Queries(1))
def laplace(answers: np.ndarray) -> float:
    return _LAPLACE(answers.item())


@black_box(claim=ZCDP(_GAUSSIAN.map(1.0)), data=Queries(1))
def gaussian(answers: np.ndarray) -> float:
    return _GAUSSIAN(answers.item())


@black_box(claim=PureDP(_MEAN.map(2)), data=Records(Real(0, 1), n=10))
def mean(data: np.ndarray) -> float:
    """Replacing a record is a symmetric distance of 2."""
    return _MEAN(data.tolist())


@black_box(claim=PureDP(_QUANTILE.map(1)), data=Records(Real(0, 1), n=5, neighbours="add_remove"))
def quantile(data: np.ndarray) -> float:
    return _QUANTILE(data.tolist())


@black_box(claim=PureDP(_HISTOGRAM.map(1)), data=_LABELLED)
def histogram(data: np.ndarray) -> list[int]:
    return _HISTOGRAM(data.tolist())


@black_box(claim=ApproxDP(*_THRESHOLDED.map(1)), data=_LABELLED)
def thresholded_counts(data: np.ndarray) -> dict[str, int]:
    return _THRESHOLDED(data.tolist())
