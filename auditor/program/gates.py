"""Finds outputs that the data switch off, and runs a model with its noise moved to reach them."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from auditor.program.coupling import coupler
from auditor.program.dependence import FIXED
from auditor.program.families import Shiftable
from auditor.program.flow import Flow, flows_of
from auditor.program.gaussian_part import degrees_of
from auditor.program.ir import Op, Program, Site, walk
from auditor.program.noise import draw_noise
from auditor.program.survey import is_slow_to_compile
from auditor.spec.datasets import Dataset, columns

Shift = dict[str, np.ndarray]


def movable_sites(program: Program) -> list[Site]:
    return [site for site in program.sites if isinstance(site.family, Shiftable) and site.size]


@lru_cache(maxsize=64)
def has_gate(program: Program) -> bool:
    """A quick test: whether a condition on the data alone decides if some noise shows."""
    flows, conditions = flows_of(program), set[int]()
    is_gated = False
    for op in (step for step, _ in walk(program.steps) if isinstance(step, Op)):
        given = [var for var in op.inputs if var in conditions]
        if op.name in ("and", "or", "select_n", "mul") and given:
            is_gated |= any(flows[var] & Flow.RANDOM for var in op.inputs)
        for var in op.outputs:
            is_condition = program.types[var].dtype == bool or len(given) == len(op.inputs)
            if is_condition and flows[var] == Flow.DATA:
                conditions.add(var)
    return is_gated and bool(movable_sites(program)) and not is_slow_to_compile(program)


def fixed_entries(program: Program, dataset: Dataset) -> np.ndarray:
    """By entry of the release, whether it provably has one value in every run on this dataset."""
    return degrees_of(program, dataset) == FIXED


def mover(program: Program, dataset: Dataset, runs: int) -> Callable[[Shift, int], Any]:
    """(shift, seed) → entries by run, and weights that give each event at most its chance."""
    data, coupled = columns(dataset), coupler(program, program, False)
    still = {site.label: np.zeros(site.stacked_shape) for site in movable_sites(program)}

    def moved(shift: Shift, seed: int) -> tuple[np.ndarray, np.ndarray]:
        noise = draw_noise(program, seed, 0, runs)
        _, leaves, weights, _ = coupled(noise, noise, data, data, still | shift)
        return np.concatenate([np.asarray(leaf, float) for leaf in leaves]), np.asarray(weights)

    return moved
