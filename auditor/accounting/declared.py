"""Takes the draws of functions that have a sampler of their own, as `noise=` describes them.

diffprivlib's and PyDP's are described here. Worker processes import this module, so it must not
import JAX.
"""

import functools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from auditor.accounting.draws import Place
from auditor.accounting.numpy_arrays import operand_of, plain, wrapped
from auditor.accounting.session import Session
from auditor.spec.noise import Noise

# This takes the session, the place, the original function and its arguments, and gives the result.
StandIn = Callable[..., Any]


def take_declared_draws(session: Session, declared: Sequence[Noise]) -> None:
    stand_ins: dict[int, Any] = {}
    for noise in declared:
        owner, name = noise._home()
        function = getattr(owner, name) if isinstance(noise.function, str) else owner
        new = stand_ins[id(function)] = _taking(function, name, functools.partial(_added, noise))
        if function is owner:
            owner = _owner_of(function)
        if owner is not None:
            is_static = isinstance(vars(owner).get(name), staticmethod)
            session.patch(owner, name, staticmethod(new) if is_static else new)
    if stand_ins:
        session.rebind(lambda value: stand_ins.get(id(value)))
    for owner, name, stand_in in _of_libraries():
        if getattr(getattr(owner, name), "_is_taken", False) and name in vars(owner):
            continue
        original = getattr(owner, name)
        original = original.__wrapped__ if hasattr(original, "_is_taken") else original
        session.patch(owner, name, _taking(original, f"{owner.__name__}.{name}", stand_in))


def _owner_of(function: Any) -> Any:
    """Find the module or class in which a function is defined, if it can be reached by name."""
    owner = sys.modules.get(getattr(function, "__module__", ""))
    *path, name = getattr(function, "__qualname__", "<").split(".")
    for step in path:
        owner = getattr(owner, step, None)
    return owner if getattr(owner, name, None) is function else None


def _taking(original: Callable[..., Any], name: str, stand_in: StandIn) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if (session := Session.active) is None:
            return original(*args, **kwargs)
        place = session.place(name)
        args, kwargs = plain(args), plain(kwargs)
        with session.suspended():
            result = original(*args, **kwargs)
        if session.tape.draws.is_constant(place):
            return result
        return stand_in(session, place, result, original, args, kwargs)

    function.__wrapped__, function._is_taken = original, True  # type: ignore[attr-defined]
    return function


def _added(
    noise: Noise,
    session: Session,
    place: Place,
    result: Any,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Give the value with the tape's noise, in the type of the library's own result."""
    value, scale = noise._read(original, args, kwargs)
    own = np.asarray(result)
    law = "two_sided_geometric" if noise.distribution == "geometric" else noise.distribution
    if not np.all(np.asarray(scale) > 0):
        return result
    identity: Hashable = None
    if own.dtype.kind == "f" and own.size and law != "two_sided_geometric":
        identity = f"{np.ravel((own - np.asarray(value)) / scale)[0]:.10g}"
    drawn = session.tape.noise(place, identity, law, scale, own.shape, float)
    is_alone = not (callable(noise.value) or isinstance(noise.value, str | None)) and value == 0
    noisy = session.rules.centred(drawn, operand_of(value), is_zero=is_alone)
    if is_alone and own.dtype.kind == "f":
        return wrapped(session, noisy)
    session.rules.close(noisy)
    final = np.array(noisy.value if own.dtype.kind == "f" else np.round(noisy.value), own.dtype)
    return final if isinstance(result, np.ndarray) else final.tolist()


def _argument(_: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return the one argument of a method."""
    return (*args, *kwargs.values())[0]


def _additive(distribution: str, scale: Callable[[Any], float]) -> StandIn:
    """Describe a method that adds noise to its one argument, with a scale that its object holds."""
    noise = Noise(
        _argument, distribution, value=_argument, scale=lambda owner, *_, **__: scale(owner)
    )
    return functools.partial(_added, noise)


def _exponential(session: Session, place: Place, _: Any, __: Any, args: Any, ___: Any) -> Any:
    masses, candidates = np.diff(args[0]._probabilities, prepend=0), args[0].candidates
    # Differences of a running sum cannot show a mass that is under its rounding.
    index = int(session.rules.categories(place, None, masses.clip(0), ()))
    if masses.min() < 1e-9:
        session.tape.obstacle = (
            f"{place} gives some outcome a probability that rounding hides. Audit a smaller ε"
        )
    return candidates[index] if candidates else index


def _binary(session: Session, place: Place, _: Any, __: Any, args: Any, kwargs: Any) -> Any:
    owner, value = args[0], _argument(*args, **kwargs)
    kept = (math.exp(owner.epsilon) + owner.delta) / (math.exp(owner.epsilon) + 1)
    masses = [kept, 1 - kept] if value == owner.value0 else [1 - kept, kept]
    return (owner.value0, owner.value1)[int(session.rules.categories(place, None, masses, ()))]


def _partition(session: Session, place: Place, _: Any, __: Any, args: Any, kwargs: Any) -> bool:
    owner, users = args[0], _argument(*args, **kwargs)
    return session.tape.keep(place, None, owner.probability_of_keep(users))


def _of_libraries() -> Iterator[tuple[type, str, StandIn]]:
    """Yield the noise functions of those libraries that the mechanism has imported."""
    if found := sys.modules.get("diffprivlib.mechanisms"):
        yield found.Laplace, "randomise", _DIFFPRIVLIB_LAPLACE
        yield found.Gaussian, "randomise", _DIFFPRIVLIB_GAUSSIAN
        yield found.Geometric, "randomise", _DIFFPRIVLIB_GEOMETRIC
        yield found.Exponential, "randomise", _exponential
        yield found.Binary, "randomise", _binary
    if found := sys.modules.get("pydp.algorithms.numerical_mechanisms"):
        yield found.LaplaceMechanism, "add_noise", _PYDP_LAPLACE
        yield found.GaussianMechanism, "add_noise", _PYDP_GAUSSIAN
    if found := getattr(sys.modules.get("pydp._pydp"), "_partition_selection", None):
        for kind in vars(found).values():
            if isinstance(kind, type) and hasattr(kind, "probability_of_keep"):
                yield kind, "should_keep", _partition


_DIFFPRIVLIB_LAPLACE = _additive(
    "laplace", lambda owner: owner.sensitivity / (owner.epsilon - math.log1p(-owner.delta))
)
_DIFFPRIVLIB_GAUSSIAN = _additive("normal", lambda owner: owner._scale)
_DIFFPRIVLIB_GEOMETRIC = _additive("geometric", lambda owner: -1 / owner._scale)
_PYDP_LAPLACE = _additive("laplace", lambda owner: owner.diversity)
_PYDP_GAUSSIAN = _additive("normal", lambda owner: owner.std)
