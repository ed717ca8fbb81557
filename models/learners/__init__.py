"""Private learners of a linear classifier, from features `x` and labels `y`.

Labels are -1 and 1, or 0 and 1, and the release is the weights. There is no intercept: add a
constant feature. The claims hold on every dataset, since rows longer than 1 are scaled down (or, in
`dp_sgd`, gradients are clipped) and a feature that is not finite counts as 0. The learners with a
delta take an epsilon of at most 100, and a delta of at least 1e-12.

The defaults are small instances, which audit quickly. `dpaudit compare` takes one to two minutes on
each, and its bounds on typical pairs are near 0, since those are sampled. Twins are in `broken`.
"""
