"""Keeps a dependency's chatter off the user's screen."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_matplotlib_log() -> Iterator[None]:
    """Matplotlib says when it builds its font cache, or has nowhere to keep it."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
