"""Takes a black box's draws from PyTorch, and follows their noise from tensor to tensor.

It is imported only once the mechanism has imported PyTorch itself.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from auditor.accounting.draws import Place
from auditor.accounting.numpy_arrays import Tracked, operand_of
from auditor.accounting.rules import COMPARISONS, shadow_of
from auditor.accounting.session import Session
from auditor.accounting.tape import Noisy

_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}
_DRAWING = {
    *("normal", "normal_", "randn", "randn_like", "rand", "rand_like", "uniform_", "exponential_"),
    *("bernoulli", "bernoulli_", "multinomial", "randperm", "randint", "randint_like", "random_"),
    *("cauchy_", "geometric_", "log_normal_", "poisson", "binomial", "_standard_gamma"),
    *("_sample_dirichlet", "gumbel_softmax", "rrelu"),
}
_KEEPING = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "contiguous"),
    *("clone", "to", "float", "double", "type", "type_as", "cpu"),
}
_MOVING = {"getitem", "t", "transpose", "permute", "expand", "narrow", "select", "repeat", "flip"}
_DESCRIBING = {
    *("set", "len", "size", "dim", "numel", "nelement", "is_floating_point", "is_complex", "hash"),
    *("zeros_like", "ones_like", "empty_like", "is_contiguous", "requires_grad", "element_size"),
    *("shape", "dtype", "device", "ndim", "grad", "grad_fn", "layout", "is_sparse", "is_leaf"),
}
_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"}
_SYNONYMS |= {"subtract": "sub", "radd": "add", "rmul": "mul", "mm": "matmul", "mv": "matmul"}
_SYNONYMS |= {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "div", "idiv": "div"}


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from _tensors_in(item)


def _array(value: Any) -> Any:
    """Give a tensor's own memory as an array, so that closing the array closes the tensor."""
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def _size_in(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    size = kwargs.get("size", args[0] if len(args) == 1 and not isinstance(args[0], int) else args)
    return tuple(map(int, size))


class TorchNoise(TorchFunctionMode):
    """This mode sees every call of PyTorch, and keeps a shadow for each tensor with open noise."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._tape, self._rules = session, session.tape, session.rules
        self._open: dict[int, tuple[weakref.ref[torch.Tensor], Noisy]] = {}

    def install(self, seed: int) -> None:
        session = self._session
        session.patches.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(seed)
        for name in ("from_numpy", "tensor", "as_tensor"):
            session.patch(torch, name, partial(self._converted, getattr(torch, name)))
        laplace = torch.distributions.Laplace
        session.patch(laplace, "rsample", self._laplace_sampler(laplace.rsample))
        session.patches.enter_context(self)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if Session.active is self._session:
            is_init = getattr(func, "__module__", None) == "torch.nn.init"
            if name in _DRAWING or "dropout" in name or is_init:
                return self._drawn(func, name if not is_init else f"nn.init.{name}", args, kwargs)
            if self._open:
                given = [*args, *kwargs.values()]
                if any(map(self._noisy_in, _tensors_in(given))):
                    return self._followed(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _noisy_in(self, tensor: Any) -> Noisy | None:
        known = self._open.get(id(tensor))
        return known[1] if known and known[0]() is tensor and known[1].shadow else None

    def _operand(self, value: Any) -> Any:
        return self._noisy_in(value) or _array(value)

    def _note(self, tensor: torch.Tensor, noisy: Noisy) -> torch.Tensor:
        self._open = {key: x for key, x in self._open.items() if x[0]() is not None and x[1].shadow}
        self._open.pop(id(tensor), None)
        if noisy.shadow:
            self._open[id(tensor)] = weakref.ref(tensor), noisy
        return tensor

    def _close(self, values: Any) -> None:
        self._rules.close(*map(self._noisy_in, _tensors_in(values)))

    def _followed(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name in (
            *("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"),
        )
        name = func.__self__.__name__ if name == "__get__" else name.strip("_")
        name, given = _SYNONYMS.get(name, name), [*args, *kwargs.values()]
        if name in ("topk", "argsort", "sort"):
            self._rules.note_ranking(*map(self._noisy_in, given))
        if name in _DESCRIBING:
            return func(*args, **kwargs)
        results: list[torch.Tensor] = []

        def compute() -> np.ndarray:
            result = func(*args, **kwargs)
            # A view would be closed along with its base, so it is made a copy.
            results.append(result.clone() if result._is_view() and not is_in_place else result)
            return _array(results[0])

        is_plain = all(t.dtype in _FLOATS or not t.is_floating_point() for t in _tensors_in(given))
        is_plain &= not {torch.float16, torch.bfloat16} & {
            x for x in given if type(x) is torch.dtype
        }
        is_kept = is_in_place and self._noisy_in(args[0])
        has_met = any((x := self._noisy_in(t)) and x.shadow and x.shadow.has_met for t in given)
        noisy = None
        if args and is_plain and "out" not in kwargs and (is_kept or not (is_in_place and has_met)):
            noisy = self._by_rule(func, name, args, kwargs, compute)
        if noisy is None:
            self._close(given)
            return func(*args, **kwargs)
        if (
            is_in_place and not is_kept
        ):  # The target may have other names, such as `p` for `p.data`.
            self._rules.close(noisy)
        return self._note(results[0], noisy) if results else torch.as_tensor(noisy.value)

    def _by_rule(
        self,
        func: Any,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        compute: Callable[[], np.ndarray],
    ) -> Noisy | None:
        rules, first = self._rules, self._operand(args[0])
        second = self._operand(args[1] if args[1:] else kwargs.get("other"))
        if name in ("add", "sub", "rsub") and len(args) <= 2:
            alpha = float(kwargs.get("alpha", 1))
            factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[name]
            return rules.add([first, second], factors, compute)
        if name in ("mul", "div", "neg") and not kwargs.get("rounding_mode"):
            place = partial(self._session.place, "/" if name == "div" else "*")
            factor = -1 if name == "neg" else second
            return rules.multiply(first, factor, compute, place, -1 if name == "div" else 1)
        if name in _KEEPING:
            return rules.keep(first, compute)
        if name == "matmul":
            return rules.matmul(first, second, compute)
        if name in COMPARISONS:
            return rules.compare(name, first, second)
        if name == "where" and len(args) == 3:
            choose = partial(np.where, _array(args[0]))
            return rules.copy([second, self._operand(args[2])], choose, compute)
        if any(map(self._noisy_in, _tensors_in([*args[1:], *kwargs.values()]))):
            return None
        if name in ("cat", "stack") or name in _MOVING:
            is_list = name not in _MOVING

            def move(*numbers: np.ndarray) -> np.ndarray:
                tensors = [torch.from_numpy(np.asarray(each)) for each in numbers]
                return func(tensors if is_list else tensors[0], *args[1:], **kwargs).numpy()

            return rules.copy(
                list(map(self._operand, args[0])) if is_list else [first], move, compute
            )
        axis = args[1] if args[1:] else kwargs.get("dim")
        if len(args) > 2 or set(kwargs) - {"dim"} or not args[0].ndim:
            return None
        if name == "sum":
            axes = range(args[0].ndim) if axis is None else np.atleast_1d(axis).tolist()
            return rules.sum(first, axes, compute)
        if name == "cumsum" and axis is not None:
            return rules.cumsum(first, axis, compute)
        if name in ("argmax", "argmin"):
            return Noisy(np.array(rules.argmax(first, axis, 1 if name == "argmax" else -1)), None)
        return None

    def _drawn(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        place = self._session.place(f"torch.{name}")
        if self._tape.draws.is_constant(place):
            self._close([*args, *kwargs.values()])
            return func(*args, **kwargs)
        identity = _identity(kwargs.get("generator"))
        kwargs = {key: item for key, item in kwargs.items() if key != "generator"}
        is_here = torch.device(kwargs.get("device") or "cpu").type == "cpu" and "out" not in kwargs
        is_here &= all(each.is_cpu for each in _tensors_in(list(args)))
        result = self._by_law(name, (place, identity), args, kwargs) if is_here else None
        if result is not None:
            return result
        self._close([*args, *kwargs.values()])
        is_fixed = "dropout" in name or name.startswith("nn.") or name.endswith("_")
        signature = None if is_fixed else repr([_array(each) for each in args])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._tape.draws.seed(place, identity, signature))
            return func(*args, **kwargs)

    def _by_law(
        self, name: str, who: tuple[Place, Hashable], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> torch.Tensor | None:
        """Make a draw whose law has a rule, or return None."""
        tape, rules, tensors = self._tape, self._rules, list(_tensors_in([*args, *kwargs.values()]))
        like = tensors[0] if tensors else None
        kind = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)

        def given(at: int, label: str, default: Any = None) -> Any:
            return args[at] if len(args) > at else kwargs.get(label, default)

        def tensor(values: Any, dtype: Any) -> torch.Tensor:
            return torch.from_numpy(np.array(values)).to(dtype)

        if name == "randperm":
            count = int(given(0, "n"))
            return tensor(tape.draws.order(*who, count, count), kwargs.get("dtype") or torch.int64)
        if name == "randint" and not {"low", "high"} & set(kwargs):
            *bounds, size = [*args, kwargs["size"]] if "size" in kwargs else args
            low, high = (0, *bounds)[-2:]
            picked = low + tape.draws.picks(*who, int(high - low), tuple(size))
            return tensor(picked, kwargs.get("dtype") or torch.int64)
        if kind not in _FLOATS or kwargs.get("requires_grad"):
            return None
        if name == "multinomial" and (given(1, "num_samples") == 1 or given(2, "replacement")):
            self._close(tensors)
            masses, count = _array(tensors[0])[..., None, :], given(1, "num_samples")
            return tensor(rules.categories(*who, masses, (*masses.shape[:-2], count)), torch.int64)
        if name == "normal":
            mean, std = given(0, "mean", 0.0), given(1, "std", 1.0)
            shape = given(2, "size") or torch.broadcast_shapes(*(each.shape for each in tensors))
            return self._noise(who, "normal", mean, std, tuple(shape), kind)
        shape = _size_in(args, kwargs) if like is None else tuple(like.shape)
        if name.startswith("bernoulli"):
            rates = given(1, "p", 0.5 if name.endswith("_") else like)
            result = tensor(rules.coins(*who, self._operand(rates), shape), kind)
        elif name in ("randn", "randn_like", "normal_"):
            result = self._noise(
                who,
                "normal",
                given(1, "mean", 0) if name == "normal_" else 0,
                given(2, "std", 1) if name == "normal_" else 1,
                shape,
                kind,
            )
        elif name == "exponential_":
            result = self._noise(who, "exponential", 0, 1 / given(1, "lambd", 1), shape, kind)
        elif name in ("rand", "rand_like") or (
            name == "uniform_" and len(args) == 1 and not kwargs
        ):
            noisy = tape.uniform(*who, shape, _FLOATS[kind])
            result = self._note(torch.from_numpy(noisy.value), noisy)
        else:
            return None
        if like is None or not name.endswith("_"):
            return result
        drawn = self._noisy_in(result)
        like.detach().copy_(result)
        return self._note(like, Noisy(_array(like), shadow_of(drawn)))

    def _noise(
        self, who: tuple[Place, Hashable], law: str, loc: Any, scale: Any, shape: Any, kind: Any
    ) -> torch.Tensor:
        self._close(scale)

        def normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
            generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
            return torch.randn(shape, generator=generator, dtype=kind).numpy()

        sampler = normal if law == "normal" else None  # NumPy's takes four times as long.
        noise = self._tape.noise(*who, law, _array(scale), shape, _FLOATS[kind], sampler)
        is_zero = not isinstance(loc, torch.Tensor) and loc == 0
        noisy = self._rules.centred(noise, self._operand(loc), is_zero=is_zero)
        return self._note(torch.from_numpy(noisy.value), noisy)

    def _laplace_sampler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Replace PyTorch's Laplace sampler, which bends a uniform in a way that has no rule."""

        def rsample(law: Any, sample_shape: Any = ()) -> torch.Tensor:
            place = self._session.place("torch.distributions.Laplace")._replace(within=None)
            is_plain = law.loc.dtype in _FLOATS and law.loc.is_cpu and not law.loc.requires_grad
            if self._tape.draws.is_constant(place) or not is_plain:
                with self._session.suspended():
                    return original(law, sample_shape)
            shape, dtype = tuple(law._extended_shape(sample_shape)), law.loc.dtype
            with torch._C.DisableTorchFunction():
                loc = law.loc if self._noisy_in(law.loc) or law.loc.any() else 0
                return self._noise(
                    (place, _identity(None)), "laplace", loc, law.scale, shape, dtype
                )

        return rsample

    def _converted(self, original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        """Make a tensor, and carry over any noise from NumPy that is still open."""
        if not isinstance(data, Tracked):
            return original(data, *args, **kwargs)
        noisy = operand_of(data)
        if shadow_of(noisy) is None or kwargs.get("dtype") not in (None, *_FLOATS):
            return original(np.asarray(data), *args, **kwargs)
        tensor = original(noisy.value.copy(), *args, **kwargs)
        return self._note(tensor, Noisy(_array(tensor), noisy.shadow))


def _identity(generator: torch.Generator | None) -> int:
    return int(torch.randint(2**62, (), generator=generator))
