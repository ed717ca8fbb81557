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


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, compiler_options=_known_options())


@cache
def _known_options() -> dict[str, str]:
    """XLA's options come and go with its versions, and they only save time."""
    try:
        jax.jit(lambda: (), compiler_options=_ON_THE_CALLING_THREAD).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return _ON_THE_CALLING_THREAD
