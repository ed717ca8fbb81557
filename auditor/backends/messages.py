"""What passes between the auditor and a process that runs a mechanism for it."""

import pickle
from typing import IO, Any, NamedTuple

from auditor.core.releases import Structure

# Set in a worker, so that a file which audits as it loads does not start workers of its own.
IS_WORKER = "DPAUDIT_WORKER"
LOADING_SECONDS = 300.0


class Request(NamedTuple):
    # A function, and for each of its calls the arguments that follow the runner. Pickled.
    work: bytes
    # Seconds that one call may take; and in a new process, which may import its libraries then.
    patience: float
    first_patience: float
    # The batch size and the like, for a compiled model.
    tuning: dict[str, Any]
    # Whether a process must first show that its noise is its own.
    wants_opening: bool
    # Whether other processes are likely to want the other cores.
    shares_cores: bool
    # The one process that may answer, if it matters.
    process: str | None


class Reply(NamedTuple):
    values: list[Any]
    notes: list[str]
    raised: list[Structure]
    float_spacing: float
    seconds: float
    slowest_call: float
    process: str
    opening: bytes | None
    # Calls that were made for `opening`, if that was in this request.
    extra_calls: int


class NotPortable(Exception):
    """Another process cannot run the mechanism. The message says why, to follow "because"."""


class AuditsAsItLoads(Exception):
    """Stops a worker's import of a file at the audit that it is working for."""


class Died(Exception):
    """The arguments are how the process ended, and the dataset that it had, if known."""


class Hung(Exception):
    """The arguments are the seconds that were waited, and the dataset, if known."""


def send(stream: IO[bytes], message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(8) + data)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes | None:
    """A pickled message, or None once the other end is gone."""
    size = int.from_bytes(stream.read(8))
    data = stream.read(size)
    return data if size and len(data) == size else None
