"""Audits one random program, and holds the result against its true loss."""

import linecache
import math
import random
import warnings
from functools import cache
from typing import Any, NamedTuple

import jax

from auditor import ApproxDP, AuditError, KLPrivacy, PureDP, Records, TVPrivacy, check, mechanism
from auditor.audits.fuzzing.brute_force import DELTA, NoTruth, Truth, truth_of
from auditor.audits.fuzzing.programs import PRELUDE, Program, random_program
from auditor.report.model import Result

_CLAIMS: dict[str, Any] = {
    "pure_dp": PureDP,
    "approx_dp": lambda epsilon: ApproxDP(epsilon, DELTA),
    "kl": KLPrivacy,
    "tv": lambda distance: TVPrivacy(min(distance, 0.99)),
}
# Brute force has errors of its own: those of half precision, of its grid, and of long sums.
_SLACK = {"finite": 1e-5, "discrete": 1e-5, "shift": 1e-5, "continuous": 2e-3}
_GRID_ERROR = 1e-4
_SAMPLES = 20_000


class Judgement(NamedTuple):
    program: Program
    # The result's verdict, "refused" for an error that names a cause, or "no truth".
    outcome: str
    # What is wrong with the result, if anything.
    fault: str | None = None


def defined(source: str, name: str, known: dict[str, Any]) -> dict[str, Any]:
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), functions := dict(known))
    return functions


@cache
def prelude() -> dict[str, Any]:
    """Shared, so that JAX compiles each loop's body once for all programs."""
    return defined(PRELUDE, "prelude.py", {})


def judge(seed: int) -> Judgement:
    program, rng = random_program(seed), random.Random(-seed)
    notion = rng.choice(["pure_dp", *_CLAIMS])
    notion = {"Laplace": "pure_dp", "Normal": "kl"}.get(program.noise, notion)
    notion = "tv" if program.kind == "continuous" else notion
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        functions = defined(program.source, f"program_{seed}.py", prelude())
        try:
            truth = truth_of(program, functions, notion)
        except NoTruth:
            return Judgement(program, "no truth")
    claimed = truth.real * rng.choice([0.9, 1.0, 1.0, 1.1]) if truth.real < math.inf else 1.0
    if program.kind == "continuous":
        claimed *= 1 + _GRID_ERROR
    domain = Records(program.record, n=program.n, neighbours=program.neighbours)
    audited = mechanism(claim=_CLAIMS[notion](claimed), data=domain)(functions["model"])
    try:
        samples = _SAMPLES if program.kind == "shift" else None
        (result,) = check(audited, seed=seed, samples=samples, jobs=1).results
    except AuditError as error:
        return Judgement(program, "refused", str(error) if "internal" in str(error) else None)
    fault = _fault(program, result, truth)
    return Judgement(program, result.verdict, fault and f"{fault}: {_shown(result, truth)}")


def _fault(program: Program, result: Result, truth: Truth) -> str | None:
    # Probabilities in half precision are off by a thousandth, in brute force too.
    slack = 0.02 if "float16" in program.source else _SLACK[program.kind]

    def exceeds(first: float, second: float) -> bool:
        return first > second * (1 + slack) + slack

    # Brute force takes the reading of a plain call.
    if readings := [note for note in result.notes if "as under jax.jit" in note]:
        is_invalid = any("infinite logits" not in note for note in readings)
        return "invalid draws are verified" if is_invalid and result.verdict == "verified" else None
    if exceeds(result.lower, truth.real):
        return "the lower bound is above the truth"
    if result.verdict == "violated" and result.claimed >= truth.real:
        return "a correct mechanism is accused"
    if result.verdict == "verified" and exceeds(truth.highest, result.claimed):
        return "a false claim is verified"
    found: dict[str, Any] = result.accounting or {}
    proved = found.get("loss" if found.get("status") == "proved" else "proved_loss")
    if proved is not None and exceeds(truth.real, proved):
        return "the proved bound is below the truth"
    if (
        result.scope == "domain"
        and result.upper is not None
        and exceeds(truth.highest, result.upper)
    ):
        return "the upper bound is below the truth"
    is_settled = result.scope == "domain" or (result.method == "exact" and program.kind == "shift")
    # Where large numbers cancel, rounding can leave outputs that are far apart for their size.
    is_missed = exceeds(min(truth.plain, 25.0), 1.01 * result.lower) and not _cancels(program)
    return "an exact audit misses plain differences" if is_settled and is_missed else None


def _cancels(program: Program) -> bool:
    return "- 1e9" in program.source


def _shown(result: Result, truth: Truth) -> str:
    return (
        f"{result.verdict} by {result.method} for {result.claim.notion} ≤ {result.claimed:.7g}, "
        f"with bounds {result.lower:.7g} to {result.upper}, against {truth}"
    )
