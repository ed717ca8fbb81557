"""A PipelineDP count, with contribution bounds and private partition selection."""

from typing import Any

import numpy as np
import pipeline_dp as dp

from auditor import Integer, Users, black_box
from auditor.audits.shipped.problem import CLAIM


@black_box(claim=CLAIM, data=Users(Integer(0, 2), n=60, max_records=3))
def pipeline_count(user: np.ndarray, value: np.ndarray, share: float = 1.0) -> dict[int, Any]:
    budget = dp.NaiveBudgetAccountant(CLAIM.epsilon / share, CLAIM.delta)
    bounds = {"max_partitions_contributed": 2, "max_contributions_per_partition": 1}
    count = dp.AggregateParams([dp.Metrics.COUNT], dp.NoiseKind.LAPLACE, **bounds)
    read = dp.DataExtractors(lambda row: row[0], lambda row: row[1], lambda _: 0)
    # PipelineDP refuses an empty list, and takes an empty iterator.
    rows = zip(user.tolist(), value.tolist(), strict=True)
    counts = dp.DPEngine(budget, dp.LocalBackend()).aggregate(rows, count, read)
    budget.compute_budgets()
    return {key: found.count for key, found in counts}
