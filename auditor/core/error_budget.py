"""Divides a run's error rate among all of its confidence bounds, by a union bound."""

from collections.abc import Iterator

# Shares such as three thirds may add up to this much over 1, and are then cut to fit.
_ROUNDING = 1e-9


class Overspent(RuntimeError):
    """The code asked an error budget for more than it holds, which is a fault of the auditor."""


class ErrorBudget:
    """A budget is a share of 1 − confidence, which is either divided into parts or spent once.

    Guarantee: the rates that are spent from a budget and all of its parts add up to no more than
    its own. By a union bound, all of those bounds hold together except with that probability.
    Assumes: each bound fails with at most the rate that `spend` gave it, and a share is taken
    before the runs that its bounds rest on.
    """

    def __init__(self, rate: float, purpose: str = "the run") -> None:
        self.rate, self.purpose = rate, purpose
        # This share of the budget's own rate has been neither set aside nor spent.
        self.share_left = 1.0
        # The budget was given this share of the rate at the root of its tree.
        self.share_of_run = 1.0
        self._parts: list[ErrorBudget] = []
        self._bounds = 0

    def take(self, share: float, purpose: str) -> "ErrorBudget":
        """Set aside this share of the budget's whole rate."""
        if not 0 <= share <= self.share_left + _ROUNDING:
            raise Overspent(
                f"{purpose} needs {share:.3g} of the error budget of {self.purpose}, of which "
                f"{self.share_left:.3g} is left"
            )
        share = min(share, self.share_left)
        part = ErrorBudget(share * self.rate, purpose)
        part.share_of_run = share * self.share_of_run
        self.share_left -= share
        self._parts.append(part)
        return part

    def split(self, count: int, purpose: str) -> list["ErrorBudget"]:
        """Divide all that is left into equal parts."""
        share = self.share_left / count
        return [self.take(share, purpose) for _ in range(count)]

    def spend(self, bounds: int = 1) -> float:
        """Spend the whole budget on this many one-sided bounds, and return the rate of each."""
        if self.share_left < 1 or self.rate <= 0:
            raise Overspent(f"the error budget of {self.purpose} is empty, or was used already")
        self.share_left, self._bounds = 0.0, bounds
        return self.rate / bounds

    def reclaim(self, purpose: str) -> "ErrorBudget":
        """Gather all that no bound has spent, for an attempt that replaces any earlier ones.

        The parts that were set aside before can no longer be used.
        """
        spent = self.spent
        for part in self._parts:
            part._close()
        self.share_left = max(1 - spent / self.rate, 0.0) if self.rate else 0.0
        return self.take(self.share_left, purpose)

    def _close(self) -> None:
        """Shrink this budget and its parts to what they have spent."""
        self.rate, self.share_left = self.spent, 0.0
        for part in self._parts:
            part._close()

    @property
    def spent(self) -> float:
        return self.rate if self._bounds else sum(part.spent for part in self._parts)

    def tree(self) -> str:
        """Draw how the rate was divided, with one line for each part that a bound spent from."""
        return "\n".join(self._lines(0))

    def _lines(self, depth: int) -> Iterator[str]:
        noun = "bounds" if self._bounds > 1 else "bound"
        bounds = f", on {self._bounds:,} {noun}" if self._bounds else ""
        yield f"{'  ' * depth}{self.purpose}: {self.rate:.3g}{bounds}"
        for part in self._parts:
            if part.spent:
                yield from part._lines(depth + 1)
