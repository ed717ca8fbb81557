"""Calls a NumPyro model with a key, and picks out its release."""

from collections import defaultdict
from typing import Any

import jax
from numpyro.primitives import Messenger

from auditor.errors import AuditError
from auditor.spec.cases import Setting


class _Sites(Messenger):
    """Seeds a model's sites and collects their values."""

    def __init__(self, key: jax.Array) -> None:
        super().__init__()
        self._key, self._keys_given = key, 0
        self.values: dict[str, list[Any]] = defaultdict(list)
        self.latent: list[str] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["is_observed"]:
            raise AuditError(
                f"site {msg['name']!r} is observed (obs= or factor), so this model is a posterior "
                "sampler, and dpaudit cannot audit those yet. If the posterior has a closed form, "
                "write a mechanism that samples from it."
            )
        needs_key = msg["type"] in ("sample", "prng_key", "plate", "control_flow")
        if needs_key and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            # NumPyro's seed handler keeps a split key, which would escape from a jax.lax.scan.
            msg["kwargs"]["rng_key"] = jax.random.fold_in(self._key, self._keys_given)
            self._keys_given += 1

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.values[msg["name"]].append(msg["value"])
        if msg["type"] == "sample":
            self.latent.append(msg["name"])


def run_model(setting: Setting, dataset: Any, key: jax.Array) -> Any:
    sites = _Sites(key)
    with sites:
        returned = setting.call(dataset)
    names = setting.mechanism.release
    if names is None and (returned is not None or not sites.latent):
        return returned
    if names and not set(names) <= sites.values.keys():
        raise AuditError(
            f"release names {min(set(names) - sites.values.keys())!r}, but the model has no such "
            f"site. Its sites are: {', '.join(sites.values) or 'none'}."
        )
    released = {name: sites.values[name] for name in names or sites.latent}
    return {name: drawn[0] if len(drawn) == 1 else drawn for name, drawn in released.items()}
