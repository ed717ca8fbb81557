"""Runs a black box on a tape, in whichever process calls it.

Worker processes import this module, so it must not import JAX.
"""

import sys
import time
from weakref import WeakSet

import numpy as np

from auditor.accounting.declared import take_declared_draws
from auditor.accounting.draws import UNTAKEN
from auditor.accounting.numpy_arrays import follow_lists, plain
from auditor.accounting.numpy_generators import take_numpy_draws, taken
from auditor.accounting.session import Session
from auditor.accounting.tape import Tape
from auditor.backends.black_box import Caller, OutputReader
from auditor.core.releases import Structure
from auditor.errors import summary
from auditor.spec.datasets import Dataset

_WARM: WeakSet[Caller] = WeakSet()


def execute(caller: Caller, dataset: Dataset, tape: Tape) -> None:
    """Call the black box once, and write its release to the tape."""
    mechanism, reader = caller.setting.mechanism, OutputReader()
    caller._report_dataset(dataset)
    started, seed = time.perf_counter(), tape.draws.seed(UNTAKEN, None)
    rng = taken(np.random.default_rng(seed))
    try:
        # Runs with little or no noise may divide by 0, which is no news to the user.
        with (
            np.errstate(all="ignore"),
            Session(tape, mechanism.function, mechanism.file) as session,
        ):
            take_numpy_draws(session, seed + 1)
            follow_lists(session)
            take_declared_draws(session, mechanism.noise)
            if "torch" in sys.modules:
                from auditor.accounting.torch_tensors import TorchNoise

                TorchNoise(session).install(seed + 2)
            tape.form = reader.read(plain(caller._call(dataset, rng)))
    except (Exception, SystemExit) as error:
        del reader.entries[:]
        tape.form = _raised(caller, dataset, seed, tape, error)
    tape.release, tape.spacing = np.array(reader.entries), max(reader.float_spacing, 2.0**-52)
    caller._note_time(started)


def warm_up(caller: Caller, dataset: Dataset) -> int:
    """Make one plain call in each process, which may import a library. Count the calls made."""
    if caller in _WARM:
        return 0
    _WARM.add(caller)
    caller.run(dataset, 0, 1)
    return 1


def _raised(
    caller: Caller, dataset: Dataset, seed: int, tape: Tape, error: BaseException
) -> Structure:
    """Take an exception as the output only if a plain call raises one too."""
    code = caller.run(dataset, seed, 1)[0, 0]
    form = caller.structures[code]
    if not (form.raised and form.text == f"raises {type(error).__name__}"):
        tape.obstacle = (
            f"a call raised {summary(error)} while its noise was followed, and a plain call did "
            "not. Add the noise to a NumPy array or a tensor before passing it on"
        )
    return form
