"""Finds the steps of a mechanism: the values that read the data, and the noise that hides each.

From a step on, its output counts as public. That is sound if the step's noise is used nowhere else,
which `require_private_noise` checks once the whole program has been read.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist

from auditor.program.ir import Site
from auditor.proof import boxes
from auditor.proof.graph import FLOAT, Graph
from auditor.proof.nodes import Kind, Node, NoProof, Part, ancestors
from auditor.proof.rescaling import in_units_of
from auditor.proof.rows import RowRules


class Law(enum.Enum):
    NORMAL = enum.auto()
    LAPLACE = enum.auto()
    # This is two-sided, and its step's `shift` is in whole units.
    GEOMETRIC = enum.auto()
    # The log density has a slope of at most 1.
    LOGISTIC = enum.auto()
    # One outcome is drawn along the last axis, and `shift` holds its log weights.
    CHOICE = enum.auto()
    # The position of the largest noisy value is released, along the last axis.
    NOISY_MAX = enum.auto()
    # Each record is randomized by itself, with the listed `masses`.
    RESPONSE = enum.auto()


# These have a log density whose slope, away from the winning side, is at most 1.
_FOR_LARGEST = (dist.Laplace, dist.Logistic, dist.Gumbel, dist.Exponential)
_FOR_SMALLEST = (dist.Laplace, dist.Logistic)
_ADDITIVE = {dist.Laplace: Law.LAPLACE, dist.Logistic: Law.LOGISTIC}
_NORMAL = (dist.Normal, dist.MultivariateNormal)
_GEOMETRIC = (dist.GeometricProbs, dist.GeometricLogits)
_NOISES = (*_NORMAL, *_FOR_LARGEST, *_GEOMETRIC)


@dataclass(frozen=True, eq=False)
class Step:
    """A step publishes something that depends on the data only as far as `shift` does."""

    law: Law
    site: Site
    # This is the noised value, in units of the noise's scale.
    shift: Node
    output: Node
    # These identify the loops around it.
    loops: tuple[int, ...]
    # It spends these draws, and also reads these nodes.
    noise: tuple[Node, ...] = ()
    reads: tuple[Node, ...] = ()
    # This serves the report alone.
    scale: Node | None = None
    # For a choice, these are the log probabilities.
    normalised: Node | None = None
    # For geometric noise, this is the fall of the log mass with each unit.
    rate: float = 0.0
    # For a response, these are the output's probabilities, with a row for each record.
    masses: np.ndarray | None = None


class _Term(NamedTuple):
    """This is a public factor times standard noise, each entry of which is another draw's entry."""

    factor: Node
    noise: Node
    draws: tuple[Node, ...]

    @property
    def part(self) -> Part:
        assert self.draws[0].part is not None
        return self.draws[0].part

    @property
    def distribution(self) -> type:
        return self.part.draw.site.family.distribution


class _Split(NamedTuple):
    """A node is the sum of a part that reads the data, some noise, and a function of `public`."""

    moved: Node | None
    terms: tuple[_Term, ...] = ()
    public: tuple[Node, ...] = ()
    # That holds only modulo the range of its dtype.
    wraps: bool = False


class Steps:
    """This collects the steps of one reading of a program."""

    def __init__(self, graph: Graph, rows: RowRules) -> None:
        self._graph, self._rows = graph, rows
        self.found: list[Step] = []
        # These identify the loops around the operation that is being read.
        self.loops: tuple[int, ...] = ()
        # By serial number, these are the scales that the draws were made with.
        self.scales: dict[int, Node] = {}
        self._splits: dict[Node, _Split] = {}
        self._is_paused = False

    def is_noisy(self, node: Node) -> bool:
        """Tell whether a node is a value that reads the data, plus noise."""
        split = self._split(node)
        return split.moved is not None and bool(split.terms) and not self._is_paused

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Find no steps meanwhile, where one operation stands for one on each record."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def has_lattice_noise(self, node: Node) -> bool:
        return any(term.distribution in _GEOMETRIC for term in self._split(node).terms)

    def note(self, nodes: Iterable[Node]) -> None:
        """Split new nodes as they are made, which keeps the recursion shallow."""
        for node in nodes:
            self._split(node)

    def _split(self, node: Node) -> _Split:
        if node not in self._splits:
            whole = _Split(node) if node.kind else _Split(None, public=(node,))
            found = None if node.is_coarse else self._new_split(node)
            self._splits[node] = found if found and found.terms else whole
        return self._splits[node]

    def _new_split(self, node: Node) -> _Split | None:
        graph, name = self._graph, node.name
        if node.part and node.part.draw.site.family.distribution in _NOISES:
            is_plain = all(arg.kind == Kind.PUBLIC for arg in node.args)
            return _Split(None, (_Term(graph.constant(1.0), node, (node,)),)) if is_plain else None
        linear = ("add", "sub", "neg", "mul", "div", "select_n", "convert_element_type")
        if name not in (*linear, "reshape", "take"):
            return None
        splits = [self._split(arg) for arg in node.args]
        if not any(split.terms for split in splits):
            return None
        wraps = (node.is_spoiled and not node.is_float) or any(split.wraps for split in splits)
        if name in ("reshape", "take", "select_n"):
            found = self._picked(node, splits)
        elif name in ("add", "sub"):
            found = self._added(
                node, splits[0], self._negated(splits[1]) if name == "sub" else splits[1]
            )
        elif name == "neg":
            found = self._negated(splits[0])
        elif name == "convert_element_type":
            found = self._converted(node, splits[0])
        else:
            found = self._scaled(node, splits)
        return found and found._replace(wraps=wraps)

    def _mapped(self, split: _Split, change: Callable[[Node], Node], *public: Node) -> _Split:
        terms = tuple(term._replace(factor=change(term.factor)) for term in split.terms)
        return _Split(
            split.moved and change(self._real(split.moved)), terms, (*split.public, *public)
        )

    def _real(self, node: Node) -> Node:
        return self._graph.cast(node, FLOAT)

    def _negated(self, split: _Split) -> _Split:
        return self._mapped(split, lambda node: self._graph.each("neg", node))

    def _added(self, node: Node, *splits: _Split) -> _Split:
        graph = self._graph
        moved = [self._real(split.moved) for split in splits if split.moved]
        terms = [term for split in splits for term in split.terms]
        # Noise that is broadcast is shared between entries, and hides none of them.
        shared = [term for term in terms if term.noise.size != node.size]
        own = (
            term._replace(noise=graph.reshape(term.noise, node.shape))
            for term in terms
            if term not in shared
        )
        public = [x for split in splits for x in split.public] + [x for t in shared for x in t[:2]]
        total = (
            graph.broadcast(reduce(lambda *x: graph.each("add", *x), moved), node.shape)
            if moved
            else None
        )
        return _Split(total, tuple(own), tuple(public))

    def _converted(self, node: Node, split: _Split) -> _Split | None:
        (arg,) = node.args
        if node.is_float:
            return None if split.wraps else split
        narrows = (
            not arg.is_float
            and node.dtype != np.bool_
            and node.dtype.itemsize <= arg.dtype.itemsize
        )
        return split if narrows else None

    def _scaled(self, node: Node, splits: Sequence[_Split]) -> _Split | None:
        noisy = 0 if node.name == "div" or (splits[0].terms and not node.args[1].kind) else 1
        factor = node.args[1 - noisy]
        if (
            factor.kind
            or node.args[noisy].size != node.size
            or (node.name == "div" and not node.is_float)
        ):
            return None
        real = self._real(factor)
        return self._mapped(splits[noisy], lambda x: self._graph.each(node.name, x, real), factor)

    def _picked(self, node: Node, splits: Sequence[_Split]) -> _Split | None:
        """Move or choose entries, if every operand has alike noise and no entry comes twice."""
        graph, args, chooser = self._graph, node.args, node.args[:0]
        if node.name == "select_n":
            chooser, args, splits = args[:1], args[1:], splits[1:]
            if chooser[0].kind or any(arg.size != node.size for arg in args):
                return None
        elif node.name == "take" and np.unique(node.params["index"]).size < node.size:
            return None
        laws = [[(x.distribution, _rate(x)) for x in split.terms] for split in splits]
        if any(each != laws[0] for each in laws):
            return None

        def pick(parts: Iterable[Node]) -> Node:
            full = [graph.broadcast(x, arg.shape) for x, arg in zip(parts, args, strict=True)]
            if node.name == "select_n":
                return graph.each("select_n", *chooser, *full)
            return (
                graph.take(full, node.params["index"])
                if node.params
                else graph.reshape(full[0], node.shape)
            )

        terms = []
        for alike in zip(*(split.terms for split in splits), strict=True):
            noise = pick(term.noise for term in alike)
            # Only one branch is taken, so branches may share their noise.
            distinct = {term.noise: term for term in alike}.values() if chooser else alike
            own = noise.without("reshape")
            draws = [own] if own.part else [draw for term in distinct for draw in term.draws]
            terms.append(_Term(pick(term.factor for term in alike), noise, tuple(draws)))
        moved = None
        if any(split.moved for split in splits):
            moved = pick(self._real(split.moved or graph.constant(0.0)) for split in splits)
        return _Split(
            moved, tuple(terms), (*chooser, *(x for split in splits for x in split.public))
        )

    def _fresh_terms(self, node: Node) -> list[_Term]:
        """List the terms that are drawn anew each time, and for a row, anew for each record."""
        kind = Kind.ROW if node.kind == Kind.ROW else Kind.PUBLIC
        return [
            term
            for term in self._split(node).terms
            if all(x.part and x.part.loops == self.loops and x.kind == kind for x in term.draws)
        ]

    def _record(
        self,
        law: Law,
        node: Node,
        terms: Sequence[_Term],
        scale: Node,
        output: Node,
        order: Sequence[int] = (),
        rate: float = 0.0,
    ) -> Node:
        graph, split = self._graph, self._split(node)
        assert split.moved is not None
        graph.origin = site = terms[0].part.draw.site
        shift = graph.broadcast(
            in_units_of(graph, self._real(split.moved), scale, self._rows.summed), node.shape
        )
        reads = [*split.public, *(term.factor for term in split.terms)]
        reads += [term.noise for term in split.terms if term not in terms]
        noise = tuple(draw for term in terms for draw in term.draws)
        reads += [arg for draw in noise for arg in draw.args]
        shift = graph.transposed(shift, order)
        scale = self.scales.get(terms[0].part.serial, scale) if len(noise) == 1 else scale
        self.found.append(
            Step(law, site, shift, output, self.loops, noise, tuple(reads), scale, rate=rate)
        )
        return output

    def settled(self, node: Node, output: Callable[[], Node]) -> Node | None:
        """Make a step of a noisy node and return its `output`, if a law covers the noise."""
        graph, terms, moved = self._graph, self._fresh_terms(node), self._split(node).moved
        if moved is None:
            return None
        options: list[tuple[float, Law, Sequence[_Term], Node, float]] = []

        def offer(law: Law, own: Sequence[_Term], scale: Node, rate: float = 0.0) -> None:
            options.append((float(scale.box.low.min()) / (rate or 1), law, own, scale, rate))

        if normal := [term for term in terms if term.distribution in _NORMAL]:
            variance = reduce(
                lambda *x: graph.each("add", *x), (graph.each("square", x.factor) for x in normal)
            )
            offer(
                Law.NORMAL,
                normal,
                graph.each("sqrt", variance) if normal[1:] else graph.each("abs", normal[0].factor),
            )
        for number, term in enumerate(terms):
            size = graph.each("abs", term.factor)
            if term.distribution in _ADDITIVE:
                offer(_ADDITIVE[term.distribution], [term], size)
            for other in (x for x in terms[:number] if self._are_opposite(x, term)):
                if term.distribution is dist.Exponential:
                    offer(Law.LAPLACE, [other, term], size)
                elif (
                    (rate := _rate(term))
                    and moved.is_whole
                    and size.value is not None
                    and (size.value == 1).all()
                ):
                    offer(Law.GEOMETRIC, [other, term], size, rate)
        if not options:
            return None
        _, law, own, scale, rate = max(reversed(options), key=lambda option: option[0])
        return self._record(law, node, own, scale, output(), rate=rate)

    def _are_opposite(self, first: _Term, second: _Term) -> bool:
        is_alike = first.distribution is second.distribution and _rate(first) == _rate(second)
        values = first.factor.value, second.factor.value
        if values[0] is not None and values[1] is not None:
            return is_alike and bool((values[0] == -values[1]).all())
        pairs = (first.factor, second.factor), (second.factor, first.factor)
        return is_alike and any(x.name == "neg" and x.args[0] is y for x, y in pairs)

    def noisy_max(
        self, node: Node, axis: int, sign: int, output: Callable[[], Node]
    ) -> Node | None:
        """Make a step of the position of the largest entry, or with a sign of −1 the smallest.

        Source: the winner stays so on the other dataset if its own noise is moved by the range of
        the entries' moves (Dwork and Roth 2014, Claim 3.9).
        """
        if self._split(node).wraps or node.kind != Kind.TOTAL:
            return None
        for term in self._fresh_terms(node):
            factor = term.factor.without("broadcast")
            if factor.value is not None and np.ptp(factor.value) == 0:
                factor = self._graph.constant(factor.value.flat[0])
            is_upwards = bool(
                (factor.box.low >= 0).all() if sign > 0 else (factor.box.high <= 0).all()
            )
            if factor.size == 1 and term.distribution in (
                _FOR_LARGEST if is_upwards else _FOR_SMALLEST
            ):
                order = [*(k for k in range(len(node.shape)) if k != axis), axis]
                scale = self._graph.each("abs", factor)
                return self._record(Law.NOISY_MAX, node, [term], scale, output(), order)
        return None

    def choice(self, site: Site, params: Node, output: Node) -> Node:
        """Make a step of a Bernoulli or categorical draw whose parameters read the data."""
        graph, is_logits = self._graph, site.family.parameters == ("logits",)
        weights = self._real(params)
        if site.family.distribution in (dist.BernoulliProbs, dist.BernoulliLogits):
            other = (
                graph.constant(np.zeros(params.shape))
                if is_logits
                else graph.each("sub", 1, weights)
            )
            index = np.arange(2 * params.size).reshape(2, *params.shape)
            weights = graph.take([other, weights], np.moveaxis(index, 0, -1))
        logits = weights if is_logits else graph.each("log", weights)
        last = len(logits.shape) - 1
        total = graph.reduced(
            "reduce_sum", graph.each("exp", logits) if is_logits else weights, [last]
        )
        normalised = graph.each(
            "sub", logits, graph.reshape(graph.each("log", total), (*total.shape, 1))
        )
        shift = _up_to_a_constant(logits)
        self.found.append(Step(Law.CHOICE, site, shift, output, self.loops, normalised=normalised))
        return output


def _up_to_a_constant(logits: Node) -> Node:
    """Undo a softmax, or a log-softmax, whose divisor is shared by all outcomes."""

    def is_common(node: Node) -> bool:
        return node.shape[-1:] in ((), (1,)) and bool(node.box.is_finite.all())

    def keeps_shape(node: Node) -> bool:
        return node.args[0].shape == node.shape and not (node.is_spoiled and node.name != "log")

    inner = logits.args[0] if logits.name == "log" else None
    if inner and inner.name == "div" and keeps_shape(inner) and is_common(inner.args[1]):
        inner = inner.args[0] if (inner.args[1].box.low >= 0).all() else None
    if inner and inner.name == "exp" and not inner.is_spoiled:
        logits = inner.args[0]
    while logits.name == "sub" and keeps_shape(logits) and is_common(logits.args[1]):
        logits = logits.args[0]
    return logits


def _rate(term: _Term) -> float | None:
    """Give the ε of a unit shift of geometric noise, if all its entries have one constant rate."""
    if term.distribution not in _GEOMETRIC:
        return None
    given = [boxes.hull_over(draw.args[0].box, None) for draw in term.draws]
    if not (box := reduce(boxes.hull, given)).is_point:
        return None
    value = float(box.low)
    if term.distribution is dist.GeometricLogits:
        return float(np.logaddexp(0, value))
    return -math.log1p(-value) if 1e-9 < value < 1 else None


def are_private(draws: Iterable[Node], used: Iterable[Node]) -> dict[Node, bool]:
    """Tell for each of some draws whether it shares no entry with another node that is `used`."""
    by_serial: dict[int, list[Part]] = defaultdict(list)
    for node in used:
        if node.part:
            by_serial[node.part.serial].append(node.part)
    counts = {
        k: np.bincount(np.concatenate([x.entries.ravel() for x in parts]))
        for k, parts in by_serial.items()
    }

    def is_private(part: Part) -> bool:
        seen = counts.get(part.serial, np.zeros(0))
        return bool((seen[part.entries[part.entries < seen.size]] <= 1).all())

    return {draw: is_private(draw.part) for draw in draws if draw.part}


def require_private_noise(
    steps: Sequence[Step], roots: Iterable[Node], exchanged: Sequence[Node]
) -> list[Node]:
    """Check that nothing else reads a step's noise, and return all the draws that are read.

    The `roots` are whatever is released. A draw is listed once more for each step that spends it.
    """
    read = (x for step in steps for x in (step.shift, *step.reads))
    used = [node for node in ancestors([*roots, *read]) if node.part]
    spent = [draw for step in steps for draw in step.noise]
    for draw, is_private in are_private([*spent, *exchanged], [*used, *spent]).items():
        if not is_private:
            assert draw.part is not None
            site = draw.part.draw.site
            raise NoProof(
                f"`{site.label}` is read in more than one place, so the proof cannot credit it as "
                "noise. Give each step a draw of its own",
                site,
            )
    return [*used, *spent]
