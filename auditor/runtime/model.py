"""Calls a NumPyro model with a key, and picks out its release."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from numpyro.distributions import ImproperUniform
from numpyro.primitives import Messenger

from auditor.errors import AuditError
from auditor.spec.cases import Setting


class IsPosterior(BaseException):
    """The model observes something, so running it forwards would give its prior.

    Not an Exception, which would count as one of the model's outputs.
    """


def _is_improper(distribution: Any) -> bool:
    inner = getattr(distribution, "base_dist", None)
    return isinstance(distribution, ImproperUniform) or (inner is not None and _is_improper(inner))


class _Sites(Messenger):
    """Seeds a model's sites and collects their values."""

    def __init__(self, key: jax.Array) -> None:
        super().__init__()
        self._key, self._keys_given = key, 0
        self.values: dict[str, list[Any]] = defaultdict(list)
        self.latent: list[str] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and (msg["is_observed"] or _is_improper(msg["fn"])):
            raise IsPosterior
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
    """Several draws are released as a list."""
    if setting.draws == 1:
        return _draw(setting, dataset, key)
    return [_draw(setting, dataset, jax.random.fold_in(key, k)) for k in range(setting.draws)]


def _draw(setting: Setting, dataset: Any, key: jax.Array) -> Any:
    sites = _Sites(key)
    with sites:
        returned = setting.call(dataset)
    return release_of(setting, returned, sites.values, sites.latent)


def release_of(
    setting: Setting, returned: Any, values: Mapping[str, list[Any]], latent: Sequence[str]
) -> Any:
    """Given what the model returned, and each site's values."""
    names = setting.mechanism.release
    if names is None and (returned is not None or not latent):
        return returned
    if names and not set(names) <= values.keys():
        raise AuditError(
            f"release names {min(set(names) - values.keys())!r}, but the model has no such "
            f"site. Its sites are: {', '.join(values) or 'none'}."
        )
    released = {name: values[name] for name in names or latent}
    return {name: drawn[0] if len(drawn) == 1 else drawn for name, drawn in released.items()}
