"""Compiles functions that our own threads call side by side."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

# XLA would share out each call among a pool of its own, which then competes with our threads. Its
# library of reductions does so too, and is several times slower over a short axis.
_ON_THE_CALLING_THREAD = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_experimental_ynn_fusion_type": "",
}
# About half the time to compile, for code that runs about a tenth slower.
_WITH_LESS_POLISH = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}


def compiled(function: Callable[..., Any], *, in_haste: bool = False) -> Callable[..., Any]:
    """In haste where compiling takes longer than all the calls."""
    return jax.jit(function, compiler_options=_known_options(in_haste))


@cache
def _known_options(in_haste: bool) -> dict[str, Any]:
    """XLA's options come and go with its versions, and they only save time."""
    options = _ON_THE_CALLING_THREAD | (_WITH_LESS_POLISH if in_haste else {})
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return _known_options(False) if in_haste else {}
    return options
