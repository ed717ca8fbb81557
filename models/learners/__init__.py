"""Private learners of a linear classifier, from features `x` and labels `y`.

Labels are -1 and 1, or 0 and 1, and the release is the weights, or in `private_vi` their means and
scales. There is no intercept: add a constant feature. The claims hold on every dataset, since rows
longer than 1 are scaled down (or gradients are clipped) and a feature that is not finite counts as
0. The learners with a delta take an epsilon of at most 100, and a delta of at least 1e-12.

The defaults are small instances, which audit quickly. Twins are in `broken`.
"""
