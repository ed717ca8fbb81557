"""Closed forms for Gaussian posteriors, each of which is a pair (mean, precision)."""

import numpy as np
from scipy import optimize, stats


def regression_posterior(x, y):
    """The weights have a standard normal prior, and the noise has variance 1."""
    precision = np.eye(x.shape[1]) + x.T @ x
    return np.linalg.solve(precision, x.T @ y), precision


def left_out(x, y):
    return [regression_posterior(np.delete(x, k, 0), np.delete(y, k)) for k in range(len(y))]


def kl(p, q):
    ratio, move = q[1] @ np.linalg.inv(p[1]), p[0] - q[0]
    return (np.trace(ratio) - move.size - np.linalg.slogdet(ratio)[1] + move @ q[1] @ move) / 2


def epsilon(p, q, delta):
    """Solve E_p (1 − exp(ε − log ratio))₊ = δ, on Sobol points of a wider Gaussian."""
    on_p, on_q = (stats.multivariate_normal(mean, np.linalg.inv(each)) for mean, each in (p, q))
    points = stats.qmc.MultivariateNormalQMC(p[0], 4 * on_p.cov, seed=0).random(2**16)
    wide = stats.multivariate_normal(p[0], 4 * on_p.cov)
    weights = np.exp(on_p.logpdf(points) - wide.logpdf(points))
    ratios = on_p.logpdf(points) - on_q.logpdf(points)

    def excess(value):
        return np.mean(weights * -np.expm1(np.minimum(value - ratios, 0))) - delta

    return optimize.brentq(excess, 0, 1e4)
