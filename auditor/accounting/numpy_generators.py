"""Takes a black box's draws from NumPy's generators, and gives it the tape's in their place.

One number is still drawn from the mechanism's own generator each time. It tells whether that
generator's state has been seen before, as it has if the seed is a constant. Worker processes import
this module, so it must not import JAX.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from auditor.accounting.draws import Place
from auditor.accounting.numpy_arrays import operand_of, plain, wrapped
from auditor.accounting.session import Session
from auditor.accounting.shadows import Shape
from auditor.backends.shifted import is_unit_range

_NOT_DRAWS = {"bit_generator", "spawn", "seed", "get_state", "set_state"}
_WIDEST_RANGE = 2**53
_GLOBAL: RandomState = np.random.mtrand._rand
_GLOBAL_NAMES = [x for x in dir(RandomState) if x in np.random.__all__ and x not in _NOT_DRAWS]
_default_rng = np.random.default_rng


def _shape(size: Any, *parameters: Any) -> Shape:
    if size is None:
        return np.broadcast_shapes(*map(np.shape, parameters))
    return tuple(np.atleast_1d(size).astype(int).tolist())


class _Draw:
    """This is one call of a generator. Its methods have NumPy's names and arguments.

    A method gives NotImplemented for a call that it has no rule for.
    """

    def __init__(self, session: Session, place: Place, identity: Hashable) -> None:
        self._session, self._tape, self._who = session, session.tape, (place, identity)

    def _noise(self, law: str, loc: Any, scale: Any, size: Any, dtype: Any = float) -> Any:
        scale = np.asarray(plain(scale), float)
        if np.any(scale < 0):
            return NotImplemented
        noise = self._tape.noise(*self._who, law, scale, _shape(size, loc, scale), dtype)
        is_zero = type(loc) in (int, float) and (loc == 0 or law == "geometric")
        centre = operand_of(loc) if np.isscalar(loc) or hasattr(loc, "_noisy") else np.asarray(loc)
        return wrapped(self._session, self._session.rules.centred(noise, centre, is_zero=is_zero))

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._noise("normal", loc, scale, size)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._noise("laplace", loc, scale, size)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._noise("logistic", loc, scale, size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._noise("gumbel", loc, scale, size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self._noise("exponential", 0, scale, size)

    def standard_normal(self, size: Any = None, dtype: Any = float, out: Any = None) -> Any:
        return self._noise("normal", 0, 1, size, dtype) if out is None else NotImplemented

    def standard_exponential(self, size: Any = None, dtype: Any = float, **others: Any) -> Any:
        return NotImplemented if others else self._noise("exponential", 0, 1, size, dtype)

    def standard_cauchy(self, size: Any = None) -> Any:
        return self._noise("cauchy", 0, 1, size)

    def randn(self, *shape: int) -> Any:
        return self.standard_normal(shape)

    def geometric(self, p: Any, size: Any = None) -> Any:
        if np.ndim(p) or not 0 < p < 1:
            return NotImplemented
        return self._noise("geometric", 1, -1 / math.log1p(-p), size, np.int64)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None, *_: Any, **__: Any) -> Any:
        variances, axes = np.linalg.eigh(np.asarray(cov, float))
        root, rules = (axes * np.sqrt(variances.clip(0))) @ axes.T, self._session.rules
        shape = (*_shape(size), len(root))
        standard = self._tape.noise(*self._who, "normal", 1.0, shape, float)
        noise = rules.matmul(standard, root, lambda: standard.value @ root)
        is_zero = not hasattr(mean, "_noisy") and not np.any(mean)
        return wrapped(self._session, rules.centred(noise, operand_of(mean), is_zero=is_zero))

    def random(self, size: Any = None, dtype: Any = float, out: Any = None) -> Any:
        if out is not None:
            return NotImplemented
        return wrapped(self._session, self._tape.uniform(*self._who, _shape(size), dtype))

    random_sample = random

    def rand(self, *shape: int) -> Any:
        return self.random(shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return self.random(size) if is_unit_range(low, high) else NotImplemented

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        if np.ndim(n) or n != 1:
            return NotImplemented
        coins = self._session.rules.coins(*self._who, operand_of(p), _shape(size, p))
        return coins.astype(np.int64)[()]

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = int, endpoint: bool = False
    ) -> Any:
        low, high = (0, low) if high is None else (low, high)
        if np.ndim(low) or np.ndim(high):
            return NotImplemented
        count = int(high) - int(low) + endpoint
        if not 0 < count <= _WIDEST_RANGE:
            return NotImplemented
        return (low + self._tape.draws.picks(*self._who, count, _shape(size))).astype(dtype)[()]

    randint = integers

    def choice(
        self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, **_: Any
    ) -> Any:
        items, shape = np.asarray(plain(a)), _shape(size)
        count, draws = items.shape[axis] if items.ndim else int(items), self._tape.draws
        if count < 1 or (not replace and (p is not None or math.prod(shape) > count)):
            return NotImplemented
        if p is not None:
            masses = np.asarray(plain(p), float)
            if masses.shape != (count,) or not abs(masses.sum() - 1) < 1e-6 or masses.min() < 0:
                return NotImplemented
            chosen = self._session.rules.categories(*self._who, masses, shape)
        elif replace:
            chosen = draws.picks(*self._who, count, shape)
        else:
            chosen = draws.order(*self._who, count, math.prod(shape)).reshape(shape)
        return np.take(items, chosen, axis) if items.ndim else np.asarray(chosen)[()]

    def permutation(self, x: Any, axis: int = 0) -> Any:
        items = np.arange(x) if isinstance(x, int | np.integer) else np.asarray(plain(x))
        count = items.shape[axis]
        return np.take(items, self._tape.draws.order(*self._who, count, count), axis)

    def shuffle(self, x: Any, axis: int = 0) -> Any:
        if type(x) is list:
            x[:] = [x[at] for at in self._tape.draws.order(*self._who, len(x), len(x))]
        elif type(x) is np.ndarray:
            x[...] = self.permutation(x, axis)
        else:
            return NotImplemented
        return None


def _taking(base: type, name: str) -> Callable[..., Any]:
    """Make the method that stands in for one of a generator's draws."""
    original = getattr(base, name)
    label = f"{'rng' if base is Generator else 'numpy.random'}.{name}"

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        session = Session.active
        if session is None:
            return original(self, *plain(args), **plain(kwargs))
        place = session.place(label)
        if session.tape.draws.is_constant(place):
            with session.suspended():
                return original(self, *plain(args), **plain(kwargs))
        bits = self.bit_generator if base is Generator else self._bit_generator
        identity = tuple(bits.random_raw(2).tolist())
        rule = getattr(_Draw(session, place, identity), name, None)
        if rule and (result := rule(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = plain(args), plain(kwargs)
        given = [np.asarray(each).tobytes() for each in (*args, *kwargs.values())]
        seed = session.tape.draws.seed(place, identity, hash(tuple(given)))
        return original(base(np.random.PCG64(seed)), *args, **kwargs)

    return method


class _LikeItsBase(type):
    """While a class stands in for its base, the base's own instances must count as its own."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__base__)  # type: ignore[arg-type]


def _subclass(base: type) -> Any:
    names = [name for name in dir(base) if not name.startswith("_") and name not in _NOT_DRAWS]
    return _LikeItsBase(base.__name__, (base,), {name: _taking(base, name) for name in names})


TakenGenerator, TakenState = _subclass(Generator), _subclass(RandomState)


def taken(generator: Any) -> Any:
    """Give a generator that shares this one's state, and whose draws a session takes."""
    if type(generator) is Generator:
        return TakenGenerator(generator.bit_generator)
    return TakenState(generator._bit_generator) if type(generator) is RandomState else None


def take_numpy_draws(session: Session, seed: int) -> None:
    """Take the draws of the global generator, of new ones, and of those in the user's globals."""
    session.patches.callback(_GLOBAL.set_state, _GLOBAL.get_state(legacy=False))
    _GLOBAL.seed(seed)  # This is for the libraries that hold on to it, such as SciPy.
    state = taken(_GLOBAL)

    def default_rng(seed: Any = None) -> Any:
        return taken(generator := _default_rng(seed)) or generator

    new = {name: getattr(state, name) for name in _GLOBAL_NAMES}
    new |= {"default_rng": default_rng, "Generator": TakenGenerator, "RandomState": TakenState}
    by_id = {id(getattr(np.random, name)): each for name, each in new.items()}

    def stand_in(value: Any) -> Any:
        is_method = type(value) is type(_GLOBAL.laplace) and value.__name__ not in _NOT_DRAWS
        if is_method and (owner := taken(getattr(value, "__self__", None))):
            return getattr(owner, value.__name__)
        return by_id.get(id(value)) or taken(value)

    session.rebind(stand_in)
    for name, each in new.items():
        session.patch(np.random, name, each)
    session.patch(np.random.mtrand, "_rand", state)
