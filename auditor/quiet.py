"""Keep the log messages of dependencies off the user's screen."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_matplotlib_log() -> Iterator[None]:
    """Hide Matplotlib's warnings, such as those about building or storing its font cache."""
    logger = logging.getLogger("matplotlib")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
