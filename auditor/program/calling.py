"""Calls a NumPyro model with a key, picks out its release, and refuses other randomness."""

import linecache
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.distributions import ImproperUniform
from numpyro.primitives import Messenger

from auditor.errors import AuditError, is_user_file, location
from auditor.spec.cases import Setting

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.\w+)*")
_STRING_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_RANDOM_MODULES = ("numpy.random", "random", "secrets")


class IsPosterior(BaseException):
    """The model observes something, so running it forwards would give its prior.

    It is not an Exception, which would count as one of the model's outputs.
    """


def _is_improper(distribution: Any) -> bool:
    inner = getattr(distribution, "base_dist", None)
    return isinstance(distribution, ImproperUniform) or (inner is not None and _is_improper(inner))


class _Sites(Messenger):
    """This handler seeds a model's sites and collects their values."""

    def __init__(self, key: jax.Array) -> None:
        super().__init__()
        self._key, self._keys_given = key, 0
        self.values: dict[str, list[Any]] = defaultdict(list)
        self.latent: list[str] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and (msg["is_observed"] or _is_improper(msg["fn"])):
            raise IsPosterior
        needs_key = msg["type"] in ("sample", "prng_key", "plate", "control_flow")
        if needs_key and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            # NumPyro's seed handler keeps a split key, which would escape from a jax.lax.scan.
            msg["kwargs"]["rng_key"] = jax.random.fold_in(self._key, self._keys_given)
            self._keys_given += 1

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.values[msg["name"]].append(msg["value"])
        if msg["type"] == "sample":
            self.latent.append(msg["name"])


def run_model(setting: Setting, dataset: Any, key: jax.Array) -> Any:
    """Run the model with this key and return its release, or a list of them for several draws."""
    if setting.draws == 1:
        return _draw(setting, dataset, key)
    return [_draw(setting, dataset, jax.random.fold_in(key, k)) for k in range(setting.draws)]


def observes(setting: Setting, dataset: Any) -> bool:
    """Tell whether the model is a posterior sampler, without disturbing any run around this."""
    try:
        with handlers.block():
            jax.eval_shape(lambda: (run_model(setting, dataset, jax.random.key(0)), None)[1])
    except IsPosterior:
        return True
    except Exception:  # The run itself will say what is wrong, if anything is.
        return False
    return False


def _draw(setting: Setting, dataset: Any, key: jax.Array) -> Any:
    sites = _Sites(key)
    with sites:
        returned = setting.call(dataset)
    return release_of(setting, returned, sites.values, sites.latent)


def release_of(
    setting: Setting, returned: Any, values: Mapping[str, list[Any]], latent: Sequence[str]
) -> Any:
    """Pick out the release, given what the model returned and each site's values."""
    names = setting.mechanism.release
    if names is None and (returned is not None or not latent):
        return returned
    if names and not set(names) <= values.keys():
        raise AuditError(
            f"release names {min(set(names) - values.keys())!r}, but the model has no such "
            f"site. Its sites are: {', '.join(values) or 'none'}."
        )
    released = {name: values[name] for name in names or latent}
    return {name: drawn[0] if len(drawn) == 1 else drawn for name, drawn in released.items()}


def refusal(cause: str, where: str) -> AuditError:
    """Make the error that refuses a value which compiling would freeze."""
    return AuditError(
        f"{cause}. Compiling would freeze it, and it would look like no noise at all. Draw noise "
        "with numpyro.sample or jax.random and build constants outside the model, or use "
        "@black_box instead of @mechanism.",
        where,
    )


class Watch:
    """This trace function looks for randomness from outside NumPyro as the user's lines run.

    Comparing two runs is not enough: a coin from a generator comes up the same half the time.
    """

    def __init__(self, own_file: str) -> None:
        self._own_file = own_file
        self._last_line = own_file
        self._states = _global_states()
        self.finding: AuditError | None = None
        # JAX raised a tracing error here. Code that catches one takes another path when traced.
        self.tracing_error: str | None = None

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        return self._on_line if file == self._own_file or is_user_file(file) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and issubclass(argument[0], jax.errors.JAXTypeError):
            here = location(frame.f_code.co_filename, frame.f_lineno)
            self.tracing_error = self.tracing_error or here
        if self.finding is None:
            self.check_global_generators()
            self._last_line = location(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and (name := _random_name(frame)):
                cause = f"{name} is randomness from outside NumPyro (numpy.random or random)"
                self.finding = refusal(cause, self._last_line)
        return self._on_line

    def check_global_generators(self) -> None:
        if self.finding is None and _global_states() != self._states:
            cause = "this line draws from the global numpy.random or random generator"
            self.finding = refusal(cause, self._last_line)


@contextmanager
def refusing_host_randomness(own_file: str) -> Iterator[Watch]:
    """Raise an error on leaving, if the user's code drew from NumPy or Python meanwhile."""
    watch, previous = Watch(own_file), sys.gettrace()
    sys.settrace(watch.on_call)
    try:
        yield watch
    finally:
        sys.settrace(previous)
        if watch.finding:
            raise watch.finding


def _global_states() -> tuple[Any, ...]:
    state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(part).tobytes() for part in state.values()]


def _random_name(frame: FrameType) -> str | None:
    """Find a name on the current line that stands for a generator, or for a function of one."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    for name in _DOTTED_NAME.findall(_STRING_OR_COMMENT.sub("", line)):
        first, *attributes = name.split(".")
        code = frame.f_code
        if first in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            value = frame.f_locals.get(first)
        else:
            value = frame.f_globals.get(first) if first in code.co_names else None
        for attribute in attributes:
            if _is_random(value):
                return str(name)
            if isinstance(value, ModuleType):
                value = getattr(value, attribute, None)
            else:  # getattr would run the user's properties.
                value = getattr(value, "__dict__", {}).get(attribute)
        if _is_random(value):
            return str(name)
    return None


def _is_random(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _RANDOM_MODULES
    if isinstance(value, _GENERATORS):
        return True
    module = str(getattr(value, "__module__", "")) if callable(value) else ""
    bound_to = getattr(value, "__self__", None) if callable(value) else None
    return isinstance(bound_to, _GENERATORS) or f"{module}.".startswith(
        tuple(f"{name}." for name in _RANDOM_MODULES)
    )
