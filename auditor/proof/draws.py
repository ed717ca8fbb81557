"""Gives each draw its value: scaled standard noise, a public draw, or the output of a choice."""

import math
from collections.abc import Sequence

import numpy as np
import numpyro.distributions as dist

from auditor.program.families import Finite, LocationScale
from auditor.program.ir import Draw, Site
from auditor.proof import boxes
from auditor.proof.boxes import INF, Box
from auditor.proof.graph import FLOAT, MOST_ENTRIES, TooLarge
from auditor.proof.lowering import NoRule, Type
from auditor.proof.nodes import Kind, Node, Part
from auditor.proof.rows import Operand, Rows, is_fixed, row_shape
from auditor.proof.values import Values, is_private, node_of

_CATEGORICAL = (dist.CategoricalProbs, dist.CategoricalLogits)
_CHOICES = (dist.BernoulliProbs, dist.BernoulliLogits, *_CATEGORICAL)


def value_of(values: Values, draw: Draw, args: list[Operand]) -> Operand:
    """Give the value of a draw with these parameters, or raise NoRule."""
    site, law = draw.site, draw.site.family.distribution
    result, given = values.type_of(draw.output), [*map(values.type_of, draw.params)]
    if isinstance(site.family, LocationScale) or law is dist.Exponential:
        return _scaled_noise(values, draw, args, given)
    public = [arg for arg in args if isinstance(arg, Node) and not is_private(arg)]
    if is_fixed(math.prod(site.shape)) and len(public) == len(args):
        return _new(values, draw, result, _support(site, public), public)
    full = Type((*site.shape, *(given[0].shape[-1:] if law in _CATEGORICAL else ())), FLOAT)
    params = [_stretched(values, *each, full) for each in zip(args, given, strict=True)]
    first, neighbours = params[0], values.neighbours
    if isinstance(first, Rows) and first.axis == len(site.shape):
        first = values.rows.whole(first)
    if isinstance(first, Rows) and not (neighbours.replaces and law in _CHOICES):
        own = [values.rows.row_of(each, first.axis, first.length) for each in params]
        return _new(values, draw, result, _support(site, own), own, first)
    if law not in _CHOICES or (isinstance(first, Rows) and neighbours.changing > 1):
        raise NoRule
    box = _support(site, []).map(lambda x: np.broadcast_to(x, (1, *site.shape)))
    return values.steps.choice(
        site, node_of(first), values.graph.input("output", box, result.dtype)
    )


def _scaled_noise(values: Values, draw: Draw, args: list[Operand], given: list[Type]) -> Operand:
    """Write a draw as `loc + scale * z`, or for an exponential one as `z / rate`."""
    site, real = draw.site, Type(draw.site.shape, FLOAT)
    if site.family.distribution is dist.MultivariateNormal:
        factor = args[1].value if isinstance(args[1], Node) else None
        if factor is None or np.tril(factor, -1).any():
            raise NoRule
        args = [args[0], values.graph.constant(np.diagonal(factor, 0, -2, -1))]
        given = [given[0], given[1]._replace(shape=factor.shape[:-1])]
    *location, scale = (_stretched(values, *x, real) for x in zip(args, given, strict=True))
    box = boxes.between(-INF, INF) if location else boxes.between(0, INF, zero=False)
    noise = _new(values, draw, real, box, [])
    (value,) = values.applied("mul" if location else "div", {}, [noise, scale], [real] * 2, [real])
    if location and ((centre := node_of(location[0]).value) is None or centre.any()):
        (value,) = values.applied("add", {}, [location[0], value], [real] * 2, [real])
    # JAX draws standard noise, and whatever multiplies it later is then its scale.
    is_standard = site.is_direct and node_of(scale).box.high.max(initial=0) == 1
    if location and not is_standard and (part := node_of(noise).without("reshape").part):
        values.steps.scales[part.serial] = node_of(scale)
    return _stretched(values, value, real, values.type_of(draw.output))


def _stretched(values: Values, value: Operand, given: Type, result: Type) -> Operand:
    """Cast a value, and broadcast it as NumPy would."""
    cast = given._replace(dtype=result.dtype)
    (value,) = values.applied("convert_element_type", {}, [value], [given], [cast])
    axes = tuple(range(len(result.shape) - len(given.shape), len(result.shape)))
    params = {"broadcast_dimensions": axes}
    return values.applied("broadcast_in_dim", params, [value], [cast], [result])[0]


def _new(
    values: Values, draw: Draw, kind: Type, box: Box, args: Sequence[Node], like: Rows | None = None
) -> Operand:
    """Make a new draw's node. It has rows if its shape is symbolic, or `like` has them."""
    graph = values.graph
    axis, length = (like.axis, like.length) if like else (None, None)
    if axis is None and not all(map(is_fixed, kind.shape)):
        axis, length = values.rows.symbolic_axis(kind.shape)
    shape = row_shape(kind.shape, axis, length)
    if not (size := math.prod(shape)):
        return graph.constant(np.zeros(shape), kind.dtype)
    if size > MOST_ENTRIES:  # The graph would refuse it too, but only after it is made.
        raise TooLarge
    part = Part(draw, next(values.serials), np.arange(size)[None], values.steps.loops)
    box = box.map(lambda x: np.broadcast_to(x, (1, size)))
    node = graph.drawn(part, box, kind.dtype, Kind.PUBLIC if axis is None else Kind.ROW, args)
    node = graph.reshape(node, shape)
    return node if axis is None else Rows(node, axis, length)


def _support(site: Site, args: Sequence[Node]) -> Box:
    """Bound a draw that is not scaled standard noise, from its parameters."""
    law = site.family.distribution
    if isinstance(site.family, Finite) and site.outcomes:
        return boxes.between(site.outcomes[0], site.outcomes[-1])
    given = [boxes.hull_over(arg.box, None) for arg in args]
    if not all(box.is_finite for box in given):
        return boxes.anything(FLOAT, ())
    if law is dist.Uniform:
        return boxes.filled(boxes.hull(*given))
    if law in (dist.GeometricProbs, dist.GeometricLogits):
        least, most = (1e-9, 1) if law is dist.GeometricProbs else (-20, INF)
        is_short = least < given[0].low and given[0].high <= most
        return boxes.between(0, 2.0**52) if is_short else boxes.anything(FLOAT, ())
    if law is dist.Gamma and all(box.low > 0 for box in given):
        return boxes.between(0, INF, zero=False)
    return boxes.anything(FLOAT, ())
