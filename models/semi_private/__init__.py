"""Semi-private learners (Alon, Bassily and Moran 2019): private labels, and a few public points.

`learner` works for any class of hypotheses, and each class has a file. Twins are in `broken`.
"""
