"""The exact loss of a mechanism with few traces: on every pair of a finite domain, or by search."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from auditor.job import Finding, Job, NotApplicable
from auditor.methods import exact
from auditor.methods.outcomes import Laws, laws_of
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.enumerating import Traces, count_traces, list_traces
from auditor.runtime.program import Program
from auditor.runtime.survey import cost_of
from auditor.runtime.symmetry import ignores_record_order
from auditor.search.rounding import Rounding
from auditor.spec.datasets import Dataset, Pair, length, map_columns, signature, take
from auditor.spec.domain import Listing

MAX_TRACES = 2**16
MAX_LISTED_PAIRS = 300_000
_MOST_SHAPES = 33
_MOST_NUMBERS = 30_000_000
_SEARCH_NUMBERS = 10_000_000

_ROUNDING_NOTE = (
    "the claim fails only through outputs or probabilities that differ by less than rounding "
    "error, so it is neither refuted nor verified"
)


def audit_by_enumeration(job: Job) -> None:
    """Guarantee: exact, up to rounding, which `lower` allows for. Assumes: trusted densities."""
    runner = job.runner
    assert isinstance(runner, CompiledRunner)
    traces = _traces_on(runner, job.domain._typical())
    try:
        job.best = _on_every_pair(job, runner)
        return
    except NotApplicable:
        pass

    def loss(pair: Pair) -> float | None:
        if job.budget.left < 2 * sum(_traces_on(runner, dataset) for dataset in pair) + 2 * traces:
            return None
        laws = laws_of(_listed(job, runner, pair), Rounding.generous(runner.float_spacing, *pair))
        return float(_losses(job, laws, np.array([[0, 1], [1, 0]]), laws.log_mass_high).max())

    affordable = max(16, _SEARCH_NUMBERS // (2 * traces * runner.widest_form.rows))
    pair = exact.worst_pair(job, loss, min(exact.MOST_PAIRS, affordable))
    if pair is None:
        raise NotApplicable(f"listing its {traces:,} traces takes more runs than the budget allows")
    listing = Listing([_stacked(dataset) for dataset in pair], np.array([[0, 1], [1, 0]]))
    job.best = _finding(job, listing, _listed(job, runner, pair))


def _on_every_pair(job: Job, runner: CompiledRunner) -> Finding:
    unordered = isinstance(runner.typical, Program) and ignores_record_order(runner.typical)
    if job.domain._count_pairs(unordered=unordered) > MAX_LISTED_PAIRS:
        raise NotApplicable
    listing = job.domain._listing(unordered=unordered)
    examples = [take(stack, (0, ...)) for stack in listing.stacks]
    if len(set(map(signature, examples))) > _MOST_SHAPES or not all(map(runner.can_run, examples)):
        raise NotApplicable
    programs = [runner.program(example) for example in examples]
    if unordered and not all(ignores_record_order(p) for p in programs if isinstance(p, Program)):
        raise NotApplicable
    runs = sum(
        length(s) * _traces_on(runner, e) for s, e in zip(listing.stacks, examples, strict=True)
    )
    if runs > job.budget.left or runs * runner.widest_form.rows > _MOST_NUMBERS:
        raise NotApplicable
    finding = _finding(job, listing, [_list(job, runner, stack) for stack in listing.stacks])
    job.pairs_tried += (len(listing.pairs) + 1) // 2
    job.sizes_tried.update(map(length, examples))
    is_reduced = job.domain._count_pairs(unordered=unordered) < job.domain._count_pairs()
    note = "the model ignores the order of the records, so one order stood for all"
    return replace(finding, covers_domain=True, notes=finding.notes + (note,) * is_reduced)


def _traces_on(runner: CompiledRunner, dataset: Dataset) -> int:
    program = runner.program(dataset)
    if not isinstance(program, Program):
        return 1
    count = count_traces(program)
    if count > MAX_TRACES or count * cost_of(program).held > _MOST_NUMBERS:
        raise NotApplicable(
            f"its draws are not all finite, with at most {MAX_TRACES:,} outcomes together"
        )
    return int(count)


def _stacked(dataset: Dataset) -> Dataset:
    return map_columns(lambda column: column[None], dataset)


def _listed(job: Job, runner: CompiledRunner, pair: Pair) -> list[Traces]:
    return [_list(job, runner, _stacked(dataset)) for dataset in pair]


def _list(job: Job, runner: CompiledRunner, stack: Dataset) -> Traces:
    program = runner.program(take(stack, (0, ...)))
    assert program is not None
    if isinstance(program, Program):
        traces = list_traces(program, stack, runner.float_spacing)
    else:
        certain = np.zeros((length(stack), 1))
        traces = Traces(certain[None] + program.code, certain, certain, certain == 0)
    job.spend(traces.log_mass.size)
    # After an impossible draw, later parameters may be anything.
    possible = np.logical_or(traces.is_valid, traces.log_mass == -np.inf)
    if not (possible.all() and np.all(np.abs(logsumexp(traces.log_mass, axis=1)) < 1e-7)):
        raise NotApplicable("a site has invalid parameters on some datasets")
    return traces._replace(log_mass_high=np.fmax(traces.log_mass_high, traces.log_mass))


def _losses(job: Job, laws: Laws, pairs: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    if len(pairs) * len(laws.cells) > 4 * _MOST_NUMBERS:
        raise NotApplicable("it has too many different outputs to list")
    chunks = np.array_split(pairs, 1 + min(len(pairs) - 1, len(pairs) * len(laws.cells) // 2**20))
    losses = []
    for chunk in chunks:
        losses.append(job.claim._loss(laws.log_mass[chunk[:, 0]], log_q[chunk[:, 1]]))
        job.spend(0)
    return np.concatenate(losses)


def _finding(job: Job, listing: Listing, listed: Sequence[Traces]) -> Finding:
    spacing = job.runner.float_spacing
    laws = laws_of(listed, Rounding.generous(spacing, *listing.stacks))
    certain = _losses(job, laws, listing.pairs, laws.log_mass_high)
    a, b = listing.pairs[certain.argmax()]
    estimate = float(job.claim._loss(laws.log_mass[a], laws.log_mass[b]))
    lower = exact.rounded_down(float(certain.max()))
    is_refuted = job.claim._is_refuted_by(lower)
    # A probability of 0 may be a rounded one. It is believed once the verdict does not rest on it.
    believed = is_refuted and estimate == np.inf

    # To verify, outputs are merged only if they differ in their last few bits.
    is_whole = all(np.array_equal(t.releases, t.releases.round(), equal_nan=True) for t in listed)
    fine = laws if is_whole else laws_of(listed, Rounding.strict(spacing))
    upper = max(float(_losses(job, fine, listing.pairs, fine.log_mass).max()), estimate, lower)
    if is_whole and any(
        np.any(np.isfinite(t.releases) & (np.abs(t.releases) >= 2**53)) for t in listed
    ):
        upper = np.inf  # Such integers lose their low bits as floats.
    log_q = laws.log_mass[b] if believed else laws.log_mass_high[b]
    return Finding(
        "exact",
        "exact",
        estimate if believed else lower,
        max(estimate, lower) if is_refuted or not job.claim._is_refuted_by(estimate) else lower,
        upper,
        Pair(listing.dataset(a), listing.dataset(b)),
        exact.evidence(job, laws.axes, laws.cells, laws.log_mass[a], log_q),
        exact.curve(laws.log_mass[a], log_q),
        notes=(_ROUNDING_NOTE,) if not is_refuted and job.claim._is_refuted_by(upper) else (),
    )
