"""Equal outputs are encoded as equal columns, and different outputs as different ones."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from auditor import AuditError
from auditor.core.releases import (
    MAX_RELEASE_NUMBERS,
    as_matrix,
    is_finely_varied,
    padded,
    rebuilt,
    split,
    template_of,
)


def column(output):
    structure, arrays = split(output)
    return as_matrix(structure, [array.reshape(-1, 1) for array in arrays], (1,))


def are_read_alike(first, second):
    return np.array_equal(*padded([column(first), column(second)]), equal_nan=True)


def test_outputs_that_differ_in_any_way_get_different_columns():
    outputs = [1, 2, 1j, "1", "2", None, [1], (1,), {"a": 1}, {"b": 1}, np.ones(2), np.ones((2, 1))]
    assert not [pair for pair in itertools.combinations(outputs, 2) if are_read_alike(*pair)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, np.float32(1)),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({0, 8}, {8, 0}),
        (object(), object()),
    ],
    ids=["dtype", "order of keys", "order of a set", "address"],
)
def test_what_is_not_part_of_an_output_leaves_its_column_alone(first, second):
    assert are_read_alike(first, second)


@given(st.integers(-(2**63), 2**63 - 2))
@example(2**60)
def test_consecutive_integers_of_any_size_are_told_apart(number):
    assert not are_read_alike(number, number + 1)


def test_entries_are_laid_out_in_order_and_can_be_named_and_rebuilt():
    output = {"counts": np.array([[1, 2], [3, 4]]), "mean": 0.5, "unit": "kg"}
    entries = column(output)[1:, 0]
    assert entries.tolist() == [1, 2, 3, 4, 0.5]
    assert split(output)[0].label(3) == "release['counts'][1, 0]"
    np.testing.assert_equal(rebuilt(template_of(output), entries), output)


def test_a_release_with_too_many_numbers_is_refused():
    with pytest.raises(AuditError, match="Audit a smaller instance"):
        split(np.zeros(MAX_RELEASE_NUMBERS + 1, bool))


def test_small_noise_is_told_from_what_cancellation_leaves():
    values = np.random.default_rng(0).random(500)
    assert is_finely_varied(1e-15 * values)
    assert not is_finely_varied(1e9 + 1e-4 * values - 1e9)
