"""The algorithms that a checkpoint can name."""

import re
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._algorithms.table import ALGORITHMS, rows_of

_CLASSES = {name.lower(): row for name, row in ALGORITHMS.items()}
_ALIASES = {
    "ppo1": "ppo",
    "ppo2": "ppo",
    "ppolstm": "recurrentppo",
    "pporecurrent": "recurrentppo",
    "ppomask": "maskableppo",
}


def name_of(kind: type) -> str:
    """The name of the stock algorithm that `kind` is or extends."""
    return next((row.name for row in rows_of(kind)), kind.__name__).lower()


def check_type(policy_type: str | type, saved: str, path: object) -> None:
    """Raise unless `policy_type` is "auto" or names the algorithm `saved`."""
    name = name_of(policy_type) if isinstance(policy_type, type) else re.sub("[-_ ]", "", str(policy_type).lower())
    name = _ALIASES.get(name, name)
    if name in ("auto", saved) or {name, saved} == {"ddpg", "td3"} or (saved == "unknown" and name in _CLASSES):
        return
    if name not in _CLASSES:
        raise ValueError(f'Unknown policy_type {policy_type!r}. Pass "auto", or one of {", ".join(sorted(_CLASSES))}.')
    raise ValueError(f'{path} holds a {saved} model, not {name}. Pass "{saved}" or "auto".')


def class_of(name: str, path: object) -> type[BaseAlgorithm]:
    """The stock class of that name."""
    if name not in _CLASSES:
        raise ValueError(f"{path} was trained by {name!r}, which is not a stock algorithm. Pass algorithm=YourClass.")
    try:
        return _CLASSES[name].stock_class()
    except ModuleNotFoundError as error:
        raise missing_module(path, error) from error


def missing_module(path: object, error: ModuleNotFoundError) -> ModuleNotFoundError:
    """The error for a model whose code is not installed."""
    contrib = (error.name or "").startswith("sb3_contrib")
    remedy = "Run: pip install sb3-contrib" if contrib else "Install it, or put it on the import path."
    return ModuleNotFoundError(f"{path} needs the module {error.name}. {remedy}", name=error.name)


def infer(data: dict[str, Any]) -> str:
    """Tell the algorithm from the attributes in an SB3 archive, which does not name it."""
    module = str(data["policy_class"].get("__module__"))
    signs = {
        "recurrentppo": "_last_lstm_states" in data or ".recurrent." in module,
        "maskableppo": ".maskable." in module,
        "ppo": "clip_range" in data,
        "trpo": "cg_max_steps" in data,
        "a2c": "gae_lambda" in data,
        "ars": "n_delta" in data,
        "tqc": "top_quantiles_to_drop_per_net" in data,
        "crossq": "target_entropy" in data and "policy_delay" in data,
        "sac": "target_entropy" in data,
        "qrdqn": ".qrdqn." in module or "n_quantiles" in data,
        "dqn": "exploration_rate" in data,
        "ddpg": data.get("policy_delay") == 1 and data.get("target_noise_clip") == 0,
        "td3": "policy_delay" in data,
    }
    return next((name for name, present in signs.items() if present), "unknown")
