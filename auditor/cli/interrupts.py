"""Remembers Ctrl-C, whose exception JAX's garbage collector or the user's code can swallow."""

import sys
from typing import Any, NoReturn


class Interrupt:
    happened = False

    @classmethod
    def handle(cls, *_: Any) -> NoReturn:
        cls.happened = True
        raise KeyboardInterrupt

    @classmethod
    def raise_if_lost(cls) -> None:
        if cls.happened:
            raise KeyboardInterrupt

    @staticmethod
    def hide_if_lost(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(unraisable)
