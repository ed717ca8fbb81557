"""Traces a mechanism into the one program that a proof reads, whatever the size of the dataset."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import Runner
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.sites import Latent
from auditor.program.ir import Program
from auditor.program.tracing import EmptyPlate, as_output, trace_with_checks
from auditor.proof import posteriors
from auditor.proof.domains import Neighbours
from auditor.proof.nodes import NoProof
from auditor.proof.sizes import at_every_size
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, split_public, take, with_public

NOT_EMPTY = "the dataset is not empty, since NumPyro has no plates of size 0"
EXACT_DRAWS = "the posterior is sampled exactly"


class Traced(NamedTuple):
    """The release is a function of so many independent `draws` of this program."""

    program: Program
    draws: int
    # For a posterior, these are the program's first inputs, and its last result is the log density.
    latents: list[Latent]
    # Under add/remove, this is the symbolic number of rows.
    size: Any
    assumptions: tuple[str, ...]


def traced(runner: Runner, neighbours: Neighbours, example: Dataset) -> Traced:
    """Trace a runner's mechanism for datasets like this one, or raise NoProof."""
    setting, draws = replace(runner.setting, draws=1), runner.setting.draws
    trace: Callable[[Any], Program] = partial(trace_with_checks, setting)
    latents: list[Latent] = []
    if isinstance(runner, PosteriorRunner):
        setting, draws = runner.one_draw
        latents = posteriors.latents_in(setting, example)
        trace = partial(posteriors.trace_density, setting, latents)
    else:
        _require_compiled(runner, example)
    assumptions: tuple[str, ...] = (EXACT_DRAWS,) if latents else ()
    if neighbours.replaces:
        return Traced(trace(example), draws, latents, None, assumptions)
    least, most = neighbours.least, neighbours.most
    program, size = at_every_size(trace, example, least, most, setting.mechanism.file)
    private, public = split_public(example)
    # JAX treats these sizes apart, and may refuse one.
    for rows in sorted({least, max(least, 1), most}):
        dataset = with_public(take(private, np.zeros(rows, int)), public)
        if draws == 1 and isinstance(runner, CompiledRunner):
            found: object = runner.traced(dataset)  # The search needs it too.
        else:
            found = _tried(trace, setting, dataset)
        if found is None and rows == 0:
            assumptions = (*assumptions, NOT_EMPTY)
        elif not (isinstance(found, Program) and found.structure == program.structure):
            raise NoProof(
                f"on {rows:,} records the model raises an error, or its release has another form. "
                "Treat every size alike, or leave small datasets out with min_n",
                setting.mechanism.location,
            )
    return Traced(program, draws, latents, size, assumptions)


def _require_compiled(runner: Runner, example: Dataset) -> None:
    """Leave it to the runner to refuse a model that calls out of JAX, or changes between calls."""
    typical = runner.traced(example) if isinstance(runner, CompiledRunner) else None
    if not isinstance(typical, Program):
        raise NoProof("the model does not compile to one program")
    if typical.has_cached_site:
        raise NoProof("a jitted function draws noise, and may repeat it. Draw it outside jax.jit")


def _tried(trace: Callable[[Any], Program], setting: Setting, dataset: Dataset) -> object:
    """Give the program for a dataset, or what the model raises, or None if a plate is empty."""
    try:
        return trace(dataset)
    except Exception as error:
        try:
            return as_output(setting, error)
        except EmptyPlate:
            return None
