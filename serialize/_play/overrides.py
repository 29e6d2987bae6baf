"""The settings that `load_model` is given: each is applied, or refused by its name."""

import difflib
from collections import deque
from typing import Any

import torch
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from vecenv._code.signatures import arguments_of
from vecenv.serialize._checkpoint.archive import Archive

#: The arguments of SB3's `load` itself.
OF_LOAD = ("device", "force_reset", "print_system_info")
_OF_THE_NETWORK = ("policy_kwargs", "use_sde")
_ATTRIBUTES = {"stats_window_size": "_stats_window_size"}


def check_settings(kind: type, archive: Archive, settings: dict[str, Any]) -> dict[str, Any]:
    """Return them under the names of the model's attributes."""
    arguments = arguments_of(kind)
    found = {_ATTRIBUTES.get(name, name): value for name, value in settings.items()}
    # An old archive lacks the attributes that SB3 has gained since.
    later = {"n_steps", "replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"}
    known = archive.data.keys() | (arguments & {*later, "normalize_advantage"}) | {*_ATTRIBUTES.values()}
    for name in found.keys() - known:
        if name in arguments:
            raise ValueError(
                f"{name} only has an effect when a model is built, so load_model cannot apply it. Drop it."
            )
        close = difflib.get_close_matches(name, [each for each in known if not each.startswith("_")], 1)
        raise TypeError(f"{kind.__name__} has no setting {name}.{f' Did you mean {close[0]}?' if close else ''}")
    for name in found.keys() & _OF_THE_NETWORK:
        saved, needs_code = archive.known_value(name)
        if not needs_code and saved != found[name]:
            raise ValueError(f"{name} cannot be changed, as the weights are those of {name}={saved!r}. Drop it.")
    return found


def prepare(values: dict[str, Any], changed: dict[str, Any]) -> None:
    """Have the model's other attributes follow, before SB3 sets it up."""
    if "replay_buffer_kwargs" in values and "replay_buffer_kwargs" not in changed:
        kwargs = values["replay_buffer_kwargs"] = dict(values["replay_buffer_kwargs"] or {})
        kwargs.update({name: changed[name] for name in ("n_steps", "gamma") if name in changed and name in kwargs})
        stock = values.get("replay_buffer_class") in (ReplayBuffer, NStepReplayBuffer)
        if "n_steps" in changed and stock and "replay_buffer_class" not in changed:
            values["replay_buffer_class"], values["replay_buffer_kwargs"] = None, {}  # SB3 then chooses again
    for name in ("ep_info_buffer", "ep_success_buffer"):
        if "_stats_window_size" in changed and values.get(name) is not None:
            values[name] = deque(values[name], changed["_stats_window_size"])


def set_entropy_coefficient(model: Any, ent_coef: float | str) -> None:
    """For SAC and its kin, whose saved tensor would override it. "auto" starts from the saved value."""
    current = model.log_ent_coef.detach().exp() if model.ent_coef_optimizer else model.ent_coef_tensor
    model.ent_coef = ent_coef
    if not (isinstance(ent_coef, str) and ent_coef.startswith("auto")):
        model.log_ent_coef = model.ent_coef_optimizer = None
        model.ent_coef_tensor = torch.tensor(float(ent_coef), device=model.device)
    elif ent_coef != "auto" or not model.ent_coef_optimizer:
        start = float(ent_coef.partition("_")[2] or current.item()) or 1.0
        model.log_ent_coef = torch.full((1,), start, device=model.device).log().requires_grad_()
        model.ent_coef_optimizer = torch.optim.Adam([model.log_ent_coef], lr=model.lr_schedule(1))
