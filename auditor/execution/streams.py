"""Keeps two processes from drawing the same noise, which would count one run as two."""

import gc
import random

import numpy as np


def reseed_generators(spared: np.random.Generator) -> None:
    """Every generator of NumPy's or Python's that is alive, the global ones too.

    A seed that is set inside a call is set again in the next, so that fault stays to be found.
    """
    alive = gc.get_objects()
    known = np.random.BitGenerator, random.Random
    kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, known)}
    for generator in [each for each in alive if type(each) in kinds]:
        if isinstance(generator, random.Random):
            generator.seed()
        elif generator is not spared.bit_generator:
            generator.state = type(generator)().state
