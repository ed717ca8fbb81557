"""Holds the tape of the black-box call that is under way, and patches libraries for that call.

Worker processes import this module, so it must not import JAX.
"""

import random
import sys
import types
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, ClassVar

from auditor.accounting.draws import Place
from auditor.accounting.rules import Rules
from auditor.accounting.tape import Tape
from auditor.errors import display_path, is_user_file

_HERE = str(Path(__file__).parent)
_MISSING = object()


class Session:
    """A session is one call of a black box on a tape. Its patches end with it."""

    # Wrapped generators may outlive their call, and then find no session here.
    active: ClassVar["Session | None"] = None

    def __init__(self, tape: Tape, function: Callable[..., Any], own_file: str) -> None:
        self.tape, self.rules, self._function, self._own_file = (
            tape,
            Rules(tape),
            function,
            own_file,
        )
        self.patches = ExitStack()

    def __enter__(self) -> "Session":
        self._entry = sys._getframe(1)
        self.patch(Session, "active", self)
        self._python_state = random.getstate()
        for name in ("random", "getrandbits"):
            self.patch(random.SystemRandom, name, self._noting(getattr(random.SystemRandom, name)))
        return self

    def __exit__(self, *_: object) -> None:
        self._note_python_draws()
        self.patches.close()
        del self._entry

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Let a library draw for itself, without that counting as unseen randomness."""
        self._note_python_draws()
        Session.active = None
        try:
            yield
        finally:
            Session.active, self._python_state = self, random.getstate()

    def _note_python_draws(self) -> None:
        self.tape.has_unseen_draws |= random.getstate() != self._python_state

    def _noting(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any) -> Any:
            self.tape.has_unseen_draws |= Session.active is self
            return draw(*args)

        return noted

    def patch(self, owner: Any, name: str, replacement: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, replacement)
        if before is _MISSING:
            self.patches.callback(delattr, owner, name)
        else:
            self.patches.callback(setattr, owner, name, before)

    def rebind(self, replacement_for: Callable[[Any], Any]) -> None:
        """Replace what the user's code has imported by name, or keeps in a global or a closure.

        `replacement_for` gives None for a value that is to stay.
        """
        function = getattr(self._function, "func", self._function)
        spaces = {id(space): space for space in _user_globals(len(sys.modules))}
        if isinstance(function, types.FunctionType):
            spaces[id(function.__globals__)] = function.__globals__
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # The cell is empty.
                    if (new := replacement_for(old := cell.cell_contents)) is not None:
                        cell.cell_contents = new
                        self.patches.callback(setattr, cell, "cell_contents", old)
        for space in spaces.values():
            for name, old in list(space.items()):
                if (new := replacement_for(old)) is not None:
                    space[name] = new
                    self.patches.callback(_put_back, space, name, new, old)

    def shadow_builtins(self, stand_ins: dict[str, Any]) -> None:
        """Give the mechanism's own module these names, unless it defines them itself."""
        space = getattr(self._function, "__globals__", {})
        for name in stand_ins.keys() - space.keys():
            space[name] = stand_ins[name]
            self.patches.callback(space.pop, name, None)

    def place(self, name: str) -> Place:
        """Locate the current call: the user's innermost line, and the library's if it is in one."""
        frame: types.FrameType | None = sys._getframe(1)
        own, within, lines = None, None, []
        while frame and frame is not self._entry:
            file = frame.f_code.co_filename
            if not _is_plumbing(file):
                lines.append(frame.f_lineno)
                if own is None and (file == self._own_file or is_user_file(file)):
                    own = _shown(file), frame.f_lineno
                elif own is None and within is None:
                    within = f"{file.rpartition('site-packages/')[2]}:{frame.f_lineno}"
            frame = frame.f_back
        shown, line = own or (None, None)
        return Place(name, shown, line, within, hash(tuple(lines)))


def _put_back(space: MutableMapping[str, Any], name: str, new: Any, old: Any) -> None:
    if space.get(name) is new:
        space[name] = old


@lru_cache(maxsize=1)
def _user_globals(module_count: int) -> list[dict[str, Any]]:
    """List the globals of the user's modules. The count tells when to look again."""
    spaces = [vars(each) for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    return [space for space in spaces if is_user_file(space.get("__file__") or "<")]


@cache
def _shown(file: str) -> str:
    return display_path(file)


@cache
def _is_plumbing(file: str) -> bool:
    names = "torch/overrides.py", "torch/_tensor.py", "numpy/lib/mixins.py", "contextlib.py"
    return file.startswith(_HERE) or file.endswith(names)
