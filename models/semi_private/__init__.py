"""Semi-private learners (Alon, Bassily and Moran 2019): private labels, and a few public points.

`learner` works for any class of hypotheses, and each class has a file. Twins are in `broken`.
To add a class, follow `thresholds`. A dichotomy that it misses costs accuracy, and never privacy.

The learner releases a hypothesis: an index would hide a cover that depends on the private points.
Points may lie anywhere, and may be tied or collinear. There can be at most 32,767 public points for
thresholds, 1,289 for intervals and 1,024 for halfplanes.
"""
