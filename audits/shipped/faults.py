"""DP-SGD in NumPy, with one fault at a time. With no fault it is their correct twin."""

from typing import Any

import numpy as np

from auditor import black_box
from auditor.audits.shipped.problem import (
    CLAIM,
    CLIP,
    EXAMPLES,
    FEATURES,
    RATE,
    STEPS,
    N,
    multiplier,
)

FAULTS = (
    *("clips_each_layer", "clips_the_mean", "shuffles", "reuses_noise", "releases_noise"),
    *("constant_seed", "releases_coins", "clip_from_data", "batch_size_from_data", "bare_bias"),
)


def _clipped(rows: np.ndarray, clip: float) -> np.ndarray:
    return rows / np.maximum(1, np.linalg.norm(rows, axis=-1, keepdims=True) / clip)


@black_box(claim=CLAIM, data=EXAMPLES, sweep={"fault": [None, *FAULTS]})
def numpy_dp_sgd(x: np.ndarray, y: np.ndarray, rng: np.random.Generator, fault: str | None) -> Any:
    clip = CLIP * (1 + np.abs(x).max()) if fault == "clip_from_data" else CLIP
    noise_rng = np.random.default_rng(0) if fault == "constant_seed" else rng
    weights, shown = rng.normal(0, 0.01, FEATURES + 1), []
    features = np.column_stack([x, np.ones(len(x))])
    order = np.arange(len(x))
    for step in range(STEPS):
        if fault == "shuffles":
            order = rng.permutation(len(x)) if step % 4 == 0 else order
            batch = np.isin(np.arange(len(x)), order[step % 4 :: 4])
        else:
            batch = rng.random(len(x)) < RATE
        errors = 1 / (1 + np.exp(-features[batch] @ weights)) - y[batch]
        gradients = errors[:, None] * features[batch]
        if fault == "clips_each_layer":
            layers = [_clipped(part, clip).sum(axis=0) for part in np.hsplit(gradients, [FEATURES])]
        elif fault == "clips_the_mean":
            layers = np.split(
                RATE * N * _clipped(gradients.sum(axis=0) / (RATE * N), clip), [FEATURES]
            )
        else:
            layers = np.split(_clipped(gradients, clip).sum(axis=0), [FEATURES])
        if step == 0 or fault != "reuses_noise":
            noises = [noise_rng.normal(0, multiplier() * clip, part.shape) for part in layers]
        noisy = [part + noise for part, noise in zip(layers, noises, strict=True)]
        noisy[1] = layers[1] if fault == "bare_bias" else noisy[1]
        divisor = max(batch.sum(), 1) if fault == "batch_size_from_data" else RATE * N
        weights = weights - np.concatenate(noisy) / divisor
        shown += {"releases_noise": [noises[0]], "releases_coins": [batch.sum()]}.get(
            fault or "", []
        )
    return weights, shown
