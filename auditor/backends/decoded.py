"""Runs a model as if it released the noisy values that its real release determines or encloses."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import Runner
from auditor.core.events import Entry, Linear, Statistic, Stepwise
from auditor.core.releases import Structure
from auditor.cutoff import require_time
from auditor.program.ir import Program
from auditor.program.jaxprs import location_of
from auditor.program.noise import StandardNoise, noise_rows, run_on, standard_noise
from auditor.program.peeling import Peeled, peeled
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Dataset

# A report names what its event reads by one of these, unless that is the release itself.
RECOVERED, ENCLOSED = "recovered", "enclosed"

# Decoding is probed on so many runs, or on as few as this if their numbers would not fit.
_PROBES, _LEAST_PROBES = 128, 16
# A decoded value may be off by this share of its standard deviation.
_MOST_ERROR = 1e-3


class PeeledRunner(CompiledRunner):
    """This runner releases the peeled values, on each dataset that shares the usual decoder."""

    def __init__(self, raw: CompiledRunner, usual: Peeled, *, encloses: bool) -> None:
        self._raw, self._usual, self._encloses = raw, usual, encloses
        # Some dataset was left out, since its release is decoded in another way or not at all.
        self.has_skipped = False
        super().__init__(raw.setting)
        self.notes, self.hints = raw.notes, raw.hints
        own_file = raw.setting.mechanism.file
        places = dict.fromkeys(filter(None, (location_of(x, own_file) for x in usual.origins)))
        self.reads = ENCLOSED if encloses else RECOVERED
        self.legend = (
            f"`recovered` is the noisy value{' at ' * bool(places)}{' and '.join([*places][:2])}, "
            f"which the release {'encloses' if encloses else 'determines'}"
        )

    def traced(self, dataset: Dataset) -> Program | Structure | None:
        traced = self._raw.traced(dataset)
        if isinstance(traced, Structure):
            self._note_structure(traced)
        if not isinstance(traced, Program):
            return traced
        if (found := self._peeled(traced)) is None:
            self.has_skipped = True
            return None
        program = self._program_of(found)
        self._note_structure(program.structure)
        self.float_spacing = self._raw.float_spacing
        return program

    def decode(self, releases: np.ndarray) -> np.ndarray:
        """Convert the real mechanism's releases into this runner's."""
        return self._usual.decode(releases)

    def survives_floats(self, dataset: Dataset, reach: float) -> bool:
        """Tell whether decoding works in floating point, on noise up to `reach` deviations out.

        A map such as tanh is one-to-one in real numbers, but far enough out it hides its operand.
        The answer is no if a run is too large to probe.
        """
        program = self._raw.program(dataset)
        if not isinstance(program, Program):
            return program is not None
        if (found := self._peeled(program)) is None or found.program.sites != program.sites:
            return False
        rows = max(noise_rows(program), program.structure.rows, found.program.structure.rows)
        if (probes := min(_PROBES, NUMBERS_IN_MEMORY // rows)) < _LEAST_PROBES:
            return False
        require_time()
        rng = np.random.default_rng(0)
        noise = standard_noise(program, rng, probes)
        deviations = (rng.uniform(-reach, reach, part.shape) for part in noise)
        far = StandardNoise(next(deviations), ndtr(next(deviations)))
        noise = StandardNoise(*map(np.hstack, zip(noise, far, strict=True)))
        true = run_on(found.program, dataset, noise)[1:]
        decoded = self.decode(run_on(program, dataset, noise))[1:]
        low, high = (decoded, decoded) if found.is_exact else np.split(decoded, 2)
        with np.errstate(all="ignore"):
            slack = _MOST_ERROR * true[:, :probes].std(axis=1, keepdims=True)
            slack = slack + 16 * self.float_spacing * np.abs(true)
            return bool(np.all((low - slack <= true) & (true <= high + slack)))

    def _peeled(self, program: Program) -> Peeled | None:
        found, usual = peeled(program, encloses=self._encloses), self._usual
        if found is None or program == usual.original:
            return found
        is_alike = found.decoder.structure == usual.decoder.structure
        return found if is_alike and found.fingerprint == usual.fingerprint else None

    def _program_of(self, found: Peeled) -> Program:
        return found.program


class EnclosingRunner(PeeledRunner):
    """This runner releases lower and then upper limits on the peeled values, from real runs.

    Its `inner` runner releases those values themselves. That is more than the mechanism does, so
    it serves only to choose an event, and for the law of a set that holds the event.
    """

    def __init__(self, raw: CompiledRunner, usual: Peeled) -> None:
        super().__init__(raw, usual, encloses=True)
        self.inner = PeeledRunner(raw, usual, encloses=True)

    def _program_of(self, found: Peeled) -> Program:
        return found.decoded

    def least(self, statistic: Statistic) -> Statistic:
        """Turn a statistic of the inner release into a lower limit on it, which reads ours."""
        width = self._usual.program.structure.rows - 1
        if isinstance(statistic, Stepwise):  # Its score rises with each of its steps.
            old = statistic.directions
            rows = old.indices + width * (old.data < 0)
            shape = old.shape[0], 1 + 2 * width
            return replace(
                statistic, directions=sparse.csr_array((old.data, rows, old.indptr), shape)
            )
        if isinstance(statistic, Linear):
            return Linear(statistic.rows + width * (statistic.weights < 0), statistic.weights)
        assert isinstance(statistic, Entry)
        return statistic


@lru_cache(maxsize=2)
def reading_runner(raw: Runner, reads: str) -> PeeledRunner | None:
    """Give the runner of the values that `reads` names, or None if the model has no such values."""
    program = raw.typical_program
    if program is None or not isinstance(raw, CompiledRunner) or raw.reads:
        return None
    if (usual := peeled(program, encloses=reads == ENCLOSED)) is None:
        return None
    return (
        EnclosingRunner(raw, usual)
        if reads == ENCLOSED
        else PeeledRunner(raw, usual, encloses=False)
    )
