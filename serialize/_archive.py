"""An SB3 archive, from version 1.0 on. Opening one runs no code; building its policy does."""

import base64
import inspect
import io
import json
import pickle
import re
import sys
import zipfile
import zlib
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import data_to_json
from stable_baselines3.common.utils import get_device

from vecenv._errors import warn
from vecenv._files import check_start, naming
from vecenv.serialize._algorithms import missing_module
from vecenv.wrappers._statistics.files import StatisticsBuilder
from vecenv.wrappers._statistics.inert_pickle import MAX_BYTES, parse

MAX_ARCHIVE_BYTES = 4 * 2**30
#: A member that marks the archive as part of a checkpoint. SB3 ignores it.
MARK = "vecenv.txt"
_SPACES = ("observation_space", "action_space")
_NUMPY_1 = np.__version__.startswith("1.")


class _Unpickler(pickle.Unpickler):
    """Also opens NumPy 2's arrays under NumPy 1. The reverse needs no help."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module.replace("numpy._core", "numpy.core") if _NUMPY_1 else module, name)


def is_pickled(value: Any) -> bool:
    """Whether an entry of `data` is a pickle rather than plain JSON."""
    return isinstance(value, dict) and ":serialized:" in value


def pickle_in(value: dict[str, Any]) -> bytes:
    """The pickle in such an entry."""
    return base64.b64decode(str(value[":serialized:"]))


class Archive:
    """The members of the zip file `content`, and its attributes as the JSON in `data` has them."""

    def __init__(self, path: Any, content: bytes) -> None:
        self.path, self.content = path, content
        with naming(path):
            check_start(content[:100])
            try:
                self._zip = zipfile.ZipFile(io.BytesIO(content))
            except (zipfile.BadZipFile, NotImplementedError, OverflowError):
                raise ValueError("it is cut short, or is not a zip file. Copy it again") from None
            if sum(member.file_size for member in self._zip.infolist()) > MAX_ARCHIVE_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB")
            self.names = self._zip.namelist()
            try:
                self.data: dict[str, Any] = json.loads(self.read("data", MAX_BYTES))
            except (RecursionError, json.JSONDecodeError, UnicodeError):
                raise ValueError("its member 'data' is damaged, or nested too deeply") from None
            if not isinstance(self.data, dict) or not all(is_pickled(self.data.get(key)) for key in _SPACES):
                raise ValueError("it is not a saved model: it has no spaces")
            if "parameters" not in self.names and not is_pickled(self.data.get("policy_class")):
                raise ValueError("it is not a saved model: it has no policy class")

    def read(self, name: str, limit: int = MAX_ARCHIVE_BYTES) -> bytes:
        """Return one member."""
        with naming(self.path):
            if name not in self.names:
                raise ValueError(f"it is not a saved model: it has no member {name!r}")
            if self._zip.getinfo(name).file_size > limit:
                raise ValueError(f"its member {name!r} is larger than the limit of {limit // 2**20} MiB")
            try:
                return self._zip.read(name)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, OverflowError) as error:
                raise ValueError(f"its member {name!r} is damaged ({error})") from None

    def space(self, key: str) -> spaces.Space:
        """Return "observation_space" or "action_space", whichever Gym or NumPy pickled it."""
        with naming(self.path):
            space = StatisticsBuilder().build(parse(pickle_in(self.data[key])))
            if not isinstance(space, spaces.Space):
                raise ValueError(f"its {key} is damaged")
        return space

    def policy(self, device: str) -> BasePolicy:
        """Build the policy alone. SB3's `load` would also need schedules, and reseed the global generators."""
        kind, kwargs, weights = self._policy_parts()
        if self.data.get("use_sde"):
            kwargs["use_sde"] = True
        schedule = [] if next(iter(list(inspect.signature(kind).parameters)[2:]), "") == "net_arch" else [lambda _: 0.0]
        with torch.random.fork_rng(devices=[]), naming(self.path):
            try:
                policy = kind(*map(self.space, _SPACES), *schedule, **kwargs)
                # Before SB3 1.7 there was one features extractor; now it has two more names.
                weights = {
                    **{
                        f"{head}_{k}": v
                        for k, v in weights.items()
                        for head in ("pi", "vf")
                        if f"{head}_{k}" in policy.state_dict()
                    },
                    **weights,
                }
                policy.load_state_dict(weights)
            except (TypeError, RuntimeError) as error:
                raise ValueError(f"its policy does not fit today's {kind.__name__} ({error})") from error
            policy = policy.to(get_device(device))
            if self.data.get("use_sde"):
                policy.reset_noise()
        policy.set_training_mode(False)
        return policy

    def _unpickle(self, key: str) -> Any:
        value = self.data.get(key)
        try:
            return _Unpickler(io.BytesIO(pickle_in(value))).load() if value and is_pickled(value) else value
        except ModuleNotFoundError as error:
            raise missing_module(self.path, error) from error
        except Exception as error:
            with naming(self.path):
                raise ValueError(f"its {key} cannot be unpickled by this Python ({error!r})") from error

    def _policy_parts(self) -> tuple[Any, dict[str, Any], dict[str, torch.Tensor]]:
        """Return the policy's class, arguments and weights, in the form that today's SB3 has."""
        kwargs = dict(self._unpickle("policy_kwargs") or {})
        kwargs.pop("device", None)
        member = self.read("policy.pth")
        with naming(self.path):
            if kwargs.pop("sde_net_arch", None) is not None:
                raise ValueError("it uses sde_net_arch, which SB3 has dropped")
            try:
                weights = torch.load(io.BytesIO(member), map_location="cpu", weights_only=True)
            except Exception as error:
                raise ValueError("its weights are damaged") from error
        layout = kwargs.get("net_arch")
        shared = [key for key in weights if key.startswith("mlp_extractor.shared_net.")]
        if isinstance(layout, list) and layout and (shared or isinstance(layout[-1], dict)):
            # Before SB3 1.8, actor and critic could share their first layers. A copy for each acts the same.
            heads = layout[-1] if isinstance(layout[-1], dict) else {}
            trunk = [size for size in layout if not isinstance(size, dict)]
            kwargs["net_arch"] = {head: trunk + heads.get(head, []) for head in ("pi", "vf")}
            old, weights = weights, {k: v for k, v in weights.items() if not k.startswith("mlp_extractor.")}
            for key, value in old.items():
                if match := re.fullmatch(r"mlp_extractor\.(\w+)\.(\d+)\.(\w+)", key):
                    for net in ("policy_net", "value_net") if key in shared else (match[1],):
                        position = int(match[2]) + (0 if key in shared else 2 * len(trunk))
                        weights[f"mlp_extractor.{net}.{position}.{match[3]}"] = value
        return self._unpickle("policy_class"), kwargs, weights

    def modernized(self) -> bytes:
        """Return an archive that stock SB3 opens here, without the Gym, NumPy or Python that wrote it."""
        info = self.read("system_info.txt").decode(errors="replace") if "system_info.txt" in self.names else ""
        same_python = re.search(rf"Python: {sys.version_info[0]}\.{sys.version_info[1]}\.", info)
        pickles = {key: pickle_in(value) for key, value in self.data.items() if is_pickled(value)}
        too_new = {key for key, value in pickles.items() if _NUMPY_1 and b"numpy._core" in value}
        if same_python and not too_new and all(b"gym.spaces" not in pickles[key] for key in _SPACES):
            return self.content
        data, members = dict(self.data), {name: self.read(name) for name in self.names}
        _, kwargs, weights = self._policy_parts()
        fresh = {key: self.space(key) for key in _SPACES} | {"policy_kwargs": kwargs}
        # A function's bytecode is only good for the Python that compiled it.
        code = {key for key, value in pickles.items() if b"CodeType" in value}
        dropped = set() if same_python else code - {*fresh, "policy_class"}
        fresh |= {key: self._unpickle(key) for key in too_new - dropped - fresh.keys()}
        data.update(json.loads(data_to_json(fresh)))
        for key in dropped:
            del data[key]
        if lost := sorted(dropped - {"lr_schedule", "exploration_schedule"}):
            warn(f"{self.path} has {', '.join(lost)} as code for another Python. Further training uses SB3's defaults.")
        members["data"] = json.dumps(data).encode()
        if b"shared_net" in members["policy.pth"]:
            members["policy.pth"] = _torch_bytes(weights)
            members["policy.optimizer.pth"] = _torch_bytes(self.policy("cpu").optimizer.state_dict())
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for name, member in members.items():
                archive.writestr(name, member)
        return stream.getvalue()


def _torch_bytes(value: Any) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def archive_of(model: Any) -> bytes:
    """Return what `model.save` writes."""
    stream = io.BytesIO()
    model.save(stream)
    return stream.getvalue()


def marked(content: bytes) -> bytes:
    """Add `MARK`, so that the archive is never played without its manifest."""
    stream = io.BytesIO(content)
    with zipfile.ZipFile(stream, "a") as archive:
        if MARK not in archive.namelist():
            archive.writestr(
                MARK, "Part of a vecenv checkpoint: manifest.json lists the layers that this model needs.\n"
            )
    return stream.getvalue()
