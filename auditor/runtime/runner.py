"""What the search and the methods ask of anything that runs a mechanism."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from auditor.runtime.releases import Form
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset


class Runner(ABC):
    # Runs that cost no more than one run does.
    batch_size: int
    # What an audit may spend if it is given no budget.
    default_runs: int
    # Constants that the mechanism is known to compare its data with.
    hints: Sequence[float] = ()
    # About how many numbers are computed from a dataset, before any noise.
    dataset_work: int = 0

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.forms: dict[float, Form] = {}
        self.notes: dict[str, None] = {}
        # The spacing of the coarsest floats that the mechanism is known to use.
        self.float_spacing = float(np.finfo(np.float64).eps)

    @abstractmethod
    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        """Independent releases, one per column. One seed gives every dataset the same noise."""

    def can_run(self, dataset: Dataset) -> bool:
        return True

    @property
    def widest_form(self) -> Form:
        return max(self.forms.values(), key=lambda form: form.rows)

    def _note_form(self, form: Form, dtypes: Iterable[Any] = ()) -> None:
        self.forms.setdefault(form.code, form)
        for dtype in dtypes:
            if jnp.issubdtype(dtype, jnp.floating):
                self.float_spacing = max(self.float_spacing, float(jnp.finfo(dtype).eps))

    def _note_empty_plate(self) -> None:
        note = "datasets that make a plate empty were not checked: NumPyro has no plate of size 0"
        self.notes[note] = None
