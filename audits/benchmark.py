"""DP-Sniper's benchmark, beside the best published bounds and two baselines.

Run `python -m auditor.audits.benchmark [NAME]...`. Its figures are in docs/benchmark.md.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click
import jax
import numpy as np
from scipy.stats import binomtest

from auditor import check
from auditor.audits.effort import quick_option, sized
from auditor.audits.numpy_baseline import SAMPLERS, in_event, sampler_for
from auditor.audits.quadrature import log_probability
from auditor.audits.tables import print_table
from auditor.backends.compiled import CompiledRunner
from auditor.spec.cases import expand
from auditor.spec.loading import load
from auditor.spec.mechanism import Mechanism

CONFIDENCE, RUNS = 0.9, 2_000_000
_RECOUNTED_RUNS, _BATCH = 2**23, 2**14

# The true ε or an upper limit on it, and the best bound of DP-Sniper or StatDP, as logged for
# Bichsel, Steffen, Bogunovic and Vechev (2021). Where ε is infinite, DP-Sniper's.
PUBLISHED = {
    "laplace": ("0.1", 0.0998),
    "truncated_geometric": ("0.1178", 0.1169),
    "noisy_hist_1": ("0.1", 0.0994),
    "noisy_hist_2": ("10", 10.002),
    "report_noisy_max_1": ("≤ 0.1", 0.0925),
    "report_noisy_max_2": ("0.1", 0.0997),
    "report_noisy_max_3": ("0.25", 0.2488),
    "report_noisy_max_4": ("∞", 0.3534),
    "svt_1": ("≤ 0.1", 0.0858),
    "svt_2": ("≤ 0.1", 0.0859),
    "svt_3": ("0.5", 0.1822),
    "svt_4": ("≤ 0.175", 0.1719),
    "svt_5": ("∞", 1.761),
    "svt_6": ("≤ 0.5", 0.3220),
    "rappor": ("0.4001", 0.3008),
    "one_time_rappor": ("0.8007", 0.5999),
    "laplace_parallel": ("0.1", 0.0350),
    "svt_34_parallel": ("≤ 0.575", 0.2616),
    "prefix_sum": ("1", 0.5774),
    "numerical_svt": ("≤ 0.1", 0.0345),
}


def _speeds(found: Mechanism) -> list[float]:
    """Millions of runs for each CPU second: compiled, and in NumPy. Each is its best of seven."""
    (case,) = expand([found], {})
    rng = np.random.default_rng(0)
    with jax.enable_x64(True):
        runner, x = CompiledRunner(case.setting), np.asarray(case.setting.domain._typical())
        sides: list[Callable[[int], Any]] = [
            lambda seed: runner.run(x, seed, runner.batch_size).shape[1],
            lambda seed: len(SAMPLERS[found.name](x, rng, _BATCH)),
        ]
        best = [0.0, 0.0]
        for turn in range(14):
            started = time.process_time()
            runs = sum(map(sides[turn % 2], range(20)))
            best[turn % 2] = max(best[turn % 2], runs / (time.process_time() - started) / 1e6)
    return best


def _witness_loss(name: str, witness: Any) -> str:
    """The witness's own loss on the NumPy version: by quadrature, or a 99.9% interval."""
    sampler = sampler_for(name, witness.event)
    if hasattr(witness, "tilt"):
        log_a, log_b = (
            log_probability(sampler, np.array(x), witness.event) for x in (witness.a, witness.b)
        )
        return f"{log_a - log_b:.4f}"
    if witness.probability_a < 1e-5:
        return "too rare"
    rng, limits = np.random.default_rng(0), []
    for x in (witness.a, witness.b):
        batches = (sampler(np.array(x), rng, _BATCH) for _ in range(_RECOUNTED_RUNS // _BATCH))
        hits = sum(int(in_event(witness.event, releases).sum()) for releases in batches)
        limits.append(binomtest(hits, _RECOUNTED_RUNS).proportion_ci(0.9995))
    (low_a, high_a), (low_b, high_b) = limits
    high = f"{math.log(high_a / low_b):.3f}" if low_b else "∞"
    return f"{math.log(low_a / high_b):.3f} to {high}"


def _rows(names: Sequence[str], seed: int) -> Iterator[list[str]]:
    mechanisms = {found.name: found for found in load("auditor.models.benchmark")}
    for name in names:
        found = mechanisms[name]
        model = found.function.__globals__[name]
        options: dict[str, Any] = {
            "seed": seed,
            "confidence": CONFIDENCE,
            "samples": sized(RUNS, 100_000),
            "jobs": 1,
        }
        started = time.process_time()
        (result,) = check(model, **options).results
        seconds = time.process_time() - started
        (counted,) = check(model, method="counts", **options).results
        truth, published = PUBLISHED[name]
        yield [
            name,
            truth,
            f"{published:.4f}",
            *(f"{math.floor(each.lower * 1e4) / 1e4:.4f}" for each in (result, counted)),
            _witness_loss(name, result.witness),
            f"{result.samples:,}",
            f"{seconds:.1f}",
            *(f"{speed:.1f}" for speed in _speeds(found)),
        ]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(PUBLISHED)), metavar="[NAME]...")
@click.option("--seed", type=click.IntRange(0), default=0)
@quick_option
def main(names: Sequence[str], seed: int) -> None:
    """Run the benchmark, or some of its mechanisms."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # As `dpaudit check` does.
    headings = ["mechanism", "true ε", "published", "dpaudit", "counts", "witness, checked"]
    headings += ["runs", "CPU s", "M runs/s", "NumPy's"]
    print_table(headings, _rows(names or sized(list(PUBLISHED), ["laplace"]), seed))


if __name__ == "__main__":
    main()
