"""Writes files as older libraries did, with none of them installed."""

import base64
import io
import json
import pickle
import re
import sys
import types
import zipfile
from unittest import mock

import numpy as np
from gymnasium import spaces


class _Modules(dict):
    """Stand-ins for the old libraries, which exist only while a pickle is written."""

    def kind(self, path):
        module, _, name = path.rpartition(".")
        for end in range(1, module.count(".") + 2):
            self.setdefault(".".join(module.split(".")[:end]), types.ModuleType(module))
        return vars(self[module]).setdefault(name, type(name, (), {"__module__": module}))


_MODULES = _Modules()
old_class = _MODULES.kind


def old(path, **state):
    instance = old_class(path)()
    vars(instance).update(state)
    return instance


def dumps(value, protocol=3):
    """Pickle with NumPy 1's module names."""
    with mock.patch.dict(sys.modules, _MODULES):
        data = pickle.dumps(value, protocol)
    return data.replace(b"numpy._core", b"numpy.core") if protocol <= 3 else data


def old_space(space):
    common = {"shape": space.shape, "dtype": space.dtype, "np_random": np.random.RandomState(0)}
    if isinstance(space, spaces.Discrete):
        return old("gym.spaces.discrete.Discrete", n=int(space.n), **common)
    return old("gym.spaces.box.Box", low=space.low, high=space.high, **common)


def old_statistics(library, mean, var):
    return old(
        f"{library}.common.running_mean_std.RunningMeanStd", mean=np.float64(mean), var=np.float64(var), count=100.0
    )


def serialized(value):
    return {":serialized:": base64.b64encode(dumps(value)).decode()}


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def age_archive(path, model, **changes):
    """Save `model` as SB3 1.x did: old Gym's spaces, and schedules that this Python cannot load."""
    model.save(stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name != "system_info.txt"}
    data = json.loads(members["data"])
    data.update({key: serialized(old_space(getattr(model, key))) for key in ("observation_space", "action_space")})
    data["lr_schedule"] = {":serialized:": base64.b64encode(b"\x80\x03cgone\nCodeType\n)R.").decode()}
    data.update(changes.pop("data", {}))
    write_zip(path, {**members, "data": json.dumps(data), **changes})


def zoo_config(**settings):
    pairs = "".join(f"  - - {key}\n    - {value}\n" for key, value in settings.items())
    return "!!python/object/apply:collections.OrderedDict\n" + re.sub("^  ", "- ", pairs)


def dense(random, name, n_in, n_out, parts=("w", "b")):
    return {
        f"{name}/{parts[0]}:0": random.normal(size=(n_in, n_out)).astype("f"),
        f"{name}/{parts[1]}:0": random.normal(size=n_out).astype("f"),
    }


def write_sb2(path, settings, weights, form):
    if form == "zip":
        np.savez(stream := io.BytesIO(), **weights)
        data = {key: value if isinstance(value, int | float) else serialized(value) for key, value in settings.items()}
        write_zip(
            path.with_suffix(".zip"),
            {"data": json.dumps(data), "parameter_list": json.dumps(list(weights)), "parameters": stream.getvalue()},
        )
    else:
        path.with_suffix(".pkl").write_bytes(
            dumps((settings, list(weights.values()) if form == "list" else weights), 4)
        )
