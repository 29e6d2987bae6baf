"""Whether the statistics that lie beside an SB3 archive are its own, judged by the observations that it recorded."""

from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv._data.batches import by_key
from vecenv._data.types import Key
from vecenv.serialize._checkpoint.archive import Archive
from vecenv.serialize._legacy import discovery
from vecenv.wrappers._transforms.moments import standardize
from vecenv.wrappers._transforms.normalize import Normalize
from vecenv.wrappers._transforms.stack import space_parts

_REMEDY = "Name its statistics with statistics=FILE, or pass statistics=False if it has none."


def doubt_without_statistics(archive: Archive) -> str | None:
    """Say why a model for which no statistics were found may need some."""
    data = archive.data
    if "learning_starts" not in data and "_last_original_obs" in data:
        normalized = bool(data["_last_original_obs"])
        if not normalized and data.get("_last_obs"):
            return None
    else:
        normalized = _left_its_space(archive)
    if near := ", ".join(map(str, discovery.unclaimed_statistics(archive.path))):
        return f"has no statistics under a name that is known, though {near} may be its own. {_REMEDY}"
    return f"was trained under VecNormalize, but no statistics are beside it. {_REMEDY}" if normalized else None


def _last_observations(archive: Archive) -> tuple[dict[Key, Any], dict[Key, Any]]:
    """The raw ones, and those that the policy was given."""
    return by_key(archive.array("_last_original_obs")), by_key(archive.array("_last_obs"))


def _left_its_space(archive: Archive) -> bool:
    """Whether an off-policy model was last given what its environment cannot have returned."""
    raw, given = _last_observations(archive)
    for key, part in space_parts(archive.space("observation_space")).items():
        pair = raw.get(key, ()), given.get(key, ())
        if isinstance(part, spaces.Box) and all(np.shape(each)[1:] == part.shape != () for each in pair):
            inside = [bool(((part.low <= each) & (each <= part.high)).all()) for each in pair]
            if inside == [True, False] or raw[key].dtype != given[key].dtype:
                return True
    return False


def vetted(archive: Archive, found: Normalize, notes: list[str]) -> Normalize | None:
    """Return the normalizer that was found if the model was trained under it. Raise where that is in doubt."""
    data, name = archive.data, archive.path.name
    # An algorithm that has no replay buffer keeps raw observations only under VecNormalize.
    recorded = "learning_starts" not in data and "_last_original_obs" in data
    normalized = recorded and bool(data["_last_original_obs"])
    if recorded and not normalized and data.get("_last_obs"):
        notes.append(f"It was trained without VecNormalize, so {found.source} is another model's, and is not used.")
        return None
    if normalized and _went_on_without(found, archive):
        raise ValueError(
            f"{found.source} lies beside {name}, but that model seems to have been trained on without them. {_REMEDY}"
        )
    if not recorded and not _explains(found, archive):
        raise ValueError(
            f"{found.source} lies beside {name}, but does not turn that model's last raw observations into those "
            f"that it was given, so it may be another model's. {_REMEDY}"
        )
    return found


def _went_on_without(normalizer: Normalize, archive: Archive) -> bool:
    """An on-policy model keeps the raw observations of a run under VecNormalize, even if a later one had none."""
    raw, given = _last_observations(archive)
    steps, at_start = (archive.data.get(key) for key in ("num_timesteps", "_num_timesteps_at_start"))
    for key, statistics in normalizer.statistics.items():
        if all(isinstance(each.get(key), np.ndarray) for each in (raw, given)):
            is_unclipped = given[key].dtype.kind == "f" and abs(given[key]).max() > 1.001 * normalizer.state["clip_obs"]
            if len(raw[key]) != len(given[key]) or is_unclipped:
                return True
            if type(steps) is type(at_start) is int and normalizer.state["training"]:
                ended_before = abs(statistics.count - at_start) <= at_start / 100 < (steps - at_start) / 2
                return ended_before or 1 <= statistics.count < (steps - at_start) / 2
    return False


def _explains(normalizer: Normalize, archive: Archive) -> bool:
    """An off-policy archive holds one step both raw and normalized or, without VecNormalize, two steps in a row."""
    raw, given = _last_observations(archive)
    settings = normalizer.state["epsilon"], normalizer.state["clip_obs"]
    with_them = without = 0.0
    for key, statistics in normalizer.statistics.items():
        if all(np.shape(part.get(key, ()))[1:] == statistics.mean.shape != () for part in (raw, given)):
            with_them += np.abs(standardize(raw[key], statistics.mean, statistics.var, *settings) - given[key]).mean()
            without += np.abs(raw[key].astype(np.float64) - given[key]).mean()
    # The statistics go on changing after a model is saved, so allow for a tenth of a standard deviation.
    return with_them <= max(0.1, without / 2)
