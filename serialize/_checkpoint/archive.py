"""An SB3 archive, from version 1.0 on. Opening one runs no code; building its policy does."""

import base64
import inspect
import io
import json
import platform
import re
import sys
import zipfile
import zlib
from contextlib import suppress
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import data_to_json
from stable_baselines3.common.utils import get_device

from vecenv._errors import warn
from vecenv._files import BadFileError, check_start, naming
from vecenv._renamed import Unpickler, current_module
from vecenv.serialize._checkpoint.algorithms import missing_module
from vecenv.serialize._checkpoint.folder import MANIFEST
from vecenv.wrappers._statistics.files import StatisticsBuilder
from vecenv.wrappers._statistics.inert_pickle import MAX_BYTES, names_in, parse

#: How much larger than the file an archive may be once it is unpacked.
MAX_ARCHIVE_BYTES = 4 * 2**30
#: A member that marks the archive as part of a checkpoint. SB3 ignores it.
MARK = "vecenv.txt"
_SPACES = ("observation_space", "action_space")
_PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"


def is_pickled(value: Any) -> bool:
    """Whether an entry of `data` is a pickle rather than plain JSON."""
    return isinstance(value, dict) and ":serialized:" in value


def pickle_in(value: Any) -> bytes:
    """The pickle in such an entry."""
    return base64.b64decode(str(value[":serialized:"]))


class Archive:
    """The members of the zip file `content`, and its attributes as the JSON in `data` has them."""

    def __init__(self, path: Any, content: bytes) -> None:
        self.path, self.content = path, content
        #: Attributes that the user supplies, in the place of those in the archive.
        self.custom_objects: dict[str, Any] = {}
        with naming(path):
            check_start(content[:100])
            try:
                self._zip = zipfile.ZipFile(io.BytesIO(content))
            except (zipfile.BadZipFile, NotImplementedError, OverflowError):
                raise ValueError("it is cut short, or is not a zip file. Copy it again") from None
            if sum(member.file_size for member in self._zip.infolist()) > MAX_ARCHIVE_BYTES + len(content):
                raise ValueError(f"it unpacks to more than the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB")
            self.names = self._zip.namelist()
            if "data" not in self.names and any(name.endswith((MANIFEST, ".zip", ".pkl")) for name in self.names):
                raise ValueError("it is a zipped folder, not a model. Unzip it, and pass the folder")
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
            if self._zip.getinfo(name).file_size > limit + len(self.content):
                raise ValueError(f"its member {name!r} is larger than the limit of {limit // 2**20} MiB")
            try:
                return self._zip.read(name)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, OverflowError) as error:
                raise ValueError(f"its member {name!r} is damaged ({error})") from None

    def space(self, key: str) -> spaces.Space:
        """Return "observation_space" or "action_space", whichever Gym or NumPy pickled it."""
        with naming(self.path):
            space = StatisticsBuilder(len(self.content)).build(parse(pickle_in(self.data[key])))
            if not isinstance(space, spaces.Space):
                raise ValueError(f"its {key} is damaged")
        return space

    def policy(self, device: str) -> BasePolicy:
        """Build the policy alone. SB3's `load` would also need schedules, and reseed the global generators."""
        kind, kwargs, weights = self._policy_parts()
        if self.data.get("use_sde"):
            kwargs["use_sde"] = True
        # The third argument is a schedule, except where it is optional, as in the policies of ARS.
        positional = list(inspect.signature(kind).parameters.values())[2:3]
        optional = any(each.default is not each.empty and each.name != "lr_schedule" for each in positional)
        schedule = [] if optional or not positional else [_no_learning]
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

    def _python(self) -> str | None:
        """The version that wrote the archive, such as "3.11"."""
        info = self.read("system_info.txt").decode(errors="replace") if "system_info.txt" in self.names else ""
        return match[1] if (match := re.search(r"Python: (\d+\.\d+)", info)) else None

    def _has_foreign_code(self, key: str) -> bool:
        """A function's bytecode is only good for the Python that compiled it."""
        value = self.data.get(key)
        return self._python() != _PYTHON and is_pickled(value) and "CodeType" in names_in(pickle_in(value))

    def _unpickle(self, key: str) -> Any:
        if key in self.custom_objects:
            return self.custom_objects[key]
        value = self.data.get(key)
        if self._has_foreign_code(key):
            raise BadFileError(
                f"{self.path} has code in its {key}, such as a class from a script, that Python "
                f"{self._python() or 'of an unknown version'} compiled. It could crash this one. Use that Python, or "
                f"supply the object again: custom_objects={{{key!r}: ...}}."
            )
        try:
            return Unpickler(io.BytesIO(pickle_in(value))).load() if value and is_pickled(value) else value
        except ModuleNotFoundError as error:
            raise missing_module(self.path, error) from error
        except Exception as error:
            with naming(self.path):
                raise ValueError(f"its {key} cannot be unpickled by this Python ({error!r})") from error

    def _weights(self) -> dict[str, torch.Tensor]:
        member = self.read("policy.pth")
        try:
            return torch.load(io.BytesIO(member), map_location="cpu", weights_only=True)
        except Exception as error:
            raise BadFileError(f"{self.path} cannot be read: its weights are damaged.") from error

    def array(self, key: str) -> Any:
        """Return an attribute that holds arrays, or None. No code is run."""
        with suppress(ValueError):
            if is_pickled(value := self.data.get(key)):
                return StatisticsBuilder(len(self.content)).build(parse(pickle_in(value)))
        return None

    def _policy_parts(self) -> tuple[Any, dict[str, Any], dict[str, torch.Tensor]]:
        """Return the policy's class, arguments and weights, in the form that today's SB3 has."""
        kwargs = dict(self._unpickle("policy_kwargs") or {})
        kwargs.pop("device", None)
        if kwargs.pop("sde_net_arch", None) is not None:
            raise BadFileError(f"{self.path} cannot be read: it uses sde_net_arch, which SB3 has dropped.")
        weights = self._weights()
        if self.data.get("n_delta"):  # before sb3-contrib 1.7, the linear policy of ARS had no Sequential
            weights = {re.sub(r"^action_net\.(?=[wb])", "action_net.0.", key): value for key, value in weights.items()}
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
        names = {key: names_in(pickle_in(value)) for key, value in self.data.items() if is_pickled(value)}
        moved = {key for key in names if any(current_module(name) != name for name in names[key])}
        old_gym = any(name.startswith("gym.spaces") for key in _SPACES for name in names[key])
        if self._python() == _PYTHON and not (moved or old_gym):
            return self.content
        data, members = dict(self.data), {name: self.read(name) for name in self.names}
        kind, kwargs, weights = self._policy_parts()
        fresh = {key: self.space(key) for key in _SPACES} | {"policy_kwargs": kwargs, "policy_class": kind}
        foreign = set(filter(self._has_foreign_code, names)) - fresh.keys()
        dropped = foreign - self.custom_objects.keys()
        fresh |= {key: self._unpickle(key) for key in (moved | foreign) - dropped - fresh.keys()}
        data.update(json.loads(data_to_json(fresh)))
        for key in dropped:
            del data[key]
        if lost := sorted(dropped - {"lr_schedule", "exploration_schedule", "delta_std_schedule"}):
            warn(f"{self.path} has {', '.join(lost)} as code for another Python. Further training uses SB3's defaults.")
        members["data"] = json.dumps(data).encode()
        members["system_info.txt"] = f"- Python: {platform.python_version()}\n".encode()
        if any(key.startswith("mlp_extractor.shared_net.") for key in self._weights()):
            members["policy.pth"] = _torch_bytes(weights)
            members["policy.optimizer.pth"] = _torch_bytes(self.policy("cpu").optimizer.state_dict())
        stream = io.BytesIO()
        with zipfile.ZipFile(stream, "w") as archive:
            for name, member in members.items():
                archive.writestr(name, member)
        return stream.getvalue()


def _no_learning(_: float) -> float:
    return 0.0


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
