"""What programs write, without the times."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch

from tests.vecenv.algorithms.models import plain

pd = pytest.importorskip("pandas")
EventAccumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator


def content_of_model(checkpoint):
    return content_of(checkpoint / "model.pkl")


def content_of(path):
    if path.suffix == ".zip" or path.name == "model.pkl":
        with zipfile.ZipFile(path) as archive:
            tensors = [name for name in archive.namelist() if name.endswith(".pth")]
            found = {name: plain(torch.load(io.BytesIO(archive.read(name)))) for name in tensors}
            return found | {"steps": json.loads(archive.read("data"))["num_timesteps"]}
    if path.suffix == ".npz":
        return dict(np.load(path))
    if path.suffix == ".csv":
        table = pd.read_csv(path, comment="#")
        return {name: table[name].to_numpy() for name in sorted({*table} - {"t", "time/fps", "time/time_elapsed"})}
    if path.suffix == ".pkl":
        value = pickle.loads(path.read_bytes())
        return vars(value.obs_rms) if "obs_rms" in vars(value) else [value.observations, value.rewards, value.pos]
    return path.read_bytes()


def files_in(folder):
    """A folder of TensorBoard's counts as one file."""
    found = {}
    for path in sorted(each for each in folder.rglob("*") if each.is_file()):
        if "tfevents" in path.name:
            events = EventAccumulator(str(path.parent)).Reload()
            tags = [tag for tag in events.Tags()["scalars"] if not tag.startswith("time/")]
            scalars = {tag: dict(sorted((each.step, each.value) for each in events.Scalars(tag))) for tag in tags}
            found[str(path.parent.relative_to(folder))] = scalars
        else:
            found[str(path.relative_to(folder))] = content_of(path)
    return found
