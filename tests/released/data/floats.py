"""A mechanism that keeps its claim in real numbers, and leaks through the low bits of floats."""

from auditor import Pairs, PureDP, black_box


@black_box(claim=PureDP(1), data=Pairs(([0.0], [1.0])))
def low_bits(data, rng):
    return data[0] + rng.laplace()
