"""The two known faults of real libraries, from domains alone. They need the `libraries` extra."""

import importlib
import math
from importlib.metadata import PackageNotFoundError, version

import pytest

from auditor import check

# Together they take nearly four CPU minutes, almost all of it inside the libraries.
pytestmark = pytest.mark.slow


def boxes_of(library, audited_version):
    try:
        installed = version(library)
    except PackageNotFoundError:
        pytest.skip(f"{library} is not installed")
    if installed != audited_version:
        pytest.skip(f"the fault is known in {library} {audited_version}")
    return importlib.import_module(f"auditor.audits.libraries.{library}_boxes")


def test_diffprivlibs_regression_fails_only_with_a_lower_bound_near_zero():
    regression = boxes_of("diffprivlib", "0.6.6").linear_regression
    symmetric, from_zero = check(regression, samples=1500, confidence=0.999).results
    assert (symmetric.verdict, from_zero.verdict) == ("not_refuted", "violated")
    assert not any("no other process" in note for note in from_zero.notes)


def test_opendps_threshold_passes_a_lone_key_more_often_than_its_delta():
    (result,) = check(boxes_of("opendp", "0.16.0").thresholded_counts).results
    # Two-sided geometric noise is at least k with probability exp(-k) / (1 + exp(-1)).
    assert result.claim.delta == pytest.approx(math.exp(-5) / (1 + math.exp(-1)), rel=1e-3)
    assert result.verdict == "violated"
    assert not any("no other process" in note for note in result.notes)
