"""Black boxes, whose outputs are counted."""

from auditor import KLPrivacy, Pairs, PureDP, Real, Records, black_box

ZERO_ONE = Pairs(([0.0], [1.0]))


@black_box(claim=[PureDP(0.5), PureDP(2)], data=Records(Real(0, 1), n=1))
def number(data, rng):
    return data.sum() + rng.laplace(0, 0.5)


@black_box(claim=PureDP(1), data=ZERO_ONE)
def raises(data, rng):
    if data[0] and rng.random() < 0.5:
        raise ValueError("a record is set")
    return 0.0


@black_box(claim=PureDP(1), data=ZERO_ONE)
def shared_noise(data, rng):
    """The noise cancels in the difference of the two entries."""
    noise = rng.laplace(0, 10)
    return [data[0] + noise, noise]


@black_box(claim=KLPrivacy(0.2), data=ZERO_ONE)
def spread(data, rng):
    """Only the size of the entries tells the datasets apart."""
    return rng.laplace(0, 1 + data[0], size=8)


def _random_keys(rng):
    return {f"k{key}": 0.5 for key in range(12) if rng.random() < 0.5}


@black_box(claim=PureDP(0.5), data=ZERO_ONE)
def key_present(data, rng):
    return _random_keys(rng) | ({"leak": 0.5} if rng.random() < 0.1 + 0.8 * data[0] else {})


@black_box(claim=PureDP(0.5), data=ZERO_ONE)
def value_by_key(data, rng):
    return _random_keys(rng) | {"total": data[0] + rng.laplace(0, 0.3)}


@black_box(claim=PureDP(0.5), data=ZERO_ONE)
def value_in_list(data, rng):
    values = rng.integers(10, 40, size=rng.integers(5, 30))
    if rng.random() < 0.1 + 0.8 * data[0]:
        values[rng.integers(len(values))] = 7
    return values.tolist()


@black_box(claim=PureDP(0.5), data=ZERO_ONE)
def many_keys(data, rng):
    return {f"k{key}" for key in range(30) if rng.random() < 0.35 + 0.3 * data[0]}


@black_box(claim=PureDP(0.5), data=ZERO_ONE)
def many_entries(data, rng):
    return {key: rng.random(rng.binomial(3, 0.3 + 0.4 * data[0])) for key in "abcdef"}
