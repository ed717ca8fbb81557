"""Defines the messages between the auditor and a process that runs a mechanism for it."""

import pickle
from typing import IO, Any, NamedTuple

from auditor.core.releases import Structure

# A worker sets this variable, so that a file which audits as it loads starts no more workers.
IS_WORKER = "DPAUDIT_WORKER"
LOADING_SECONDS = 300.0
# A heartbeat is the current dataset as text, or this while the worker imports a request's function.
IMPORTING = "importing"


class WorkRequest(NamedTuple):
    """A request asks a process to call one function on its runner, several times."""

    # This is a pickled function, with each call's arguments after the runner.
    work: bytes
    # A call may take this many seconds, or longer in a new process, which may import libraries.
    timeout: float
    first_timeout: float
    # These attributes, such as the batch size, are set on a compiled model's runner.
    tuning: dict[str, Any]
    # A fingerprint of its first outputs shows whether a process shares its noise with another.
    wants_fingerprint: bool
    # If other processes need the other cores, native libraries get one thread.
    shares_cores: bool
    # If a process is named, no other may answer.
    process: str | None


class Reply(NamedTuple):
    """A reply holds the value of each call, and what the process learned while making them."""

    values: list[Any]
    notes: list[str]
    raised: list[Structure]
    float_spacing: float
    seconds: float
    slowest_call: float
    process: str
    fingerprint: bytes | None
    # This counts the calls that were made for the fingerprint during this request.
    extra_calls: int


class NotPortable(Exception):
    """Another process cannot run the mechanism. The message says why, to follow "because"."""


class AuditsAsItLoads(Exception):
    """A file started an audit while a worker was importing it, which stops the import there."""


class Died(Exception):
    """A process ended. The arguments are how it ended, and its dataset if that is known."""


class Hung(Exception):
    """A call timed out. The arguments are the timeout, and its dataset if that is known."""


def send(stream: IO[bytes], message: Any) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(8) + data)
    stream.flush()


def receive(stream: IO[bytes]) -> bytes | None:
    """Return the next message, still pickled, or None once the other end is gone."""
    size = int.from_bytes(stream.read(8))
    data = stream.read(size)
    return data if size and len(data) == size else None
