"""Whether the statistics that lie beside an SB3 archive are its own, judged by the observations that it recorded."""

import numpy as np

from vecenv._batches import by_key
from vecenv.serialize._checkpoint.archive import Archive
from vecenv.serialize._legacy import discovery
from vecenv.wrappers._transforms.moments import standardize
from vecenv.wrappers._transforms.normalize import Normalize

_REMEDY = "Name its statistics with statistics=FILE, or pass statistics=False if it has none."


def vetted(archive: Archive, found: Normalize | None, notes: list[str]) -> Normalize | None:
    """Return the normalizer that the model was trained under. Raise or add a note where that is in doubt."""
    data, name = archive.data, archive.path.name
    # An algorithm that has no replay buffer keeps raw observations only under VecNormalize.
    recorded = "learning_starts" not in data and "_last_original_obs" in data
    normalized = recorded and bool(data["_last_original_obs"])
    if recorded and not normalized and data.get("_last_obs"):
        if found:
            notes.append(f"It was trained without VecNormalize, so {found.source} is another model's, and is not used.")
        return None
    if found is None:
        if near := ", ".join(map(str, discovery.unclaimed_statistics(archive.path))):
            notes.append(f"It plays without statistics, though {near} may be its own. {_REMEDY}")
        elif normalized:
            notes.append(
                f"{name} was trained under VecNormalize, but no statistics are beside it. Unless only rewards were "
                "normalized, it will play badly: name their file with statistics=..."
            )
    elif not recorded and not _explains(found, archive):
        raise ValueError(
            f"{found.source} lies beside {name}, but does not turn that model's last raw observations into those "
            f"that it was given, so it may be another model's. {_REMEDY}"
        )
    return found


def _explains(normalizer: Normalize, archive: Archive) -> bool:
    """An off-policy archive holds one step both raw and normalized or, without VecNormalize, two steps in a row."""
    raw, given = (by_key(archive.array(key)) for key in ("_last_original_obs", "_last_obs"))
    settings = normalizer.state["epsilon"], normalizer.state["clip_obs"]
    with_them = without = 0.0
    for key, statistics in normalizer.statistics.items():
        if all(np.shape(part.get(key, ()))[1:] == statistics.mean.shape != () for part in (raw, given)):
            with_them += np.abs(standardize(raw[key], statistics.mean, statistics.var, *settings) - given[key]).mean()
            without += np.abs(raw[key].astype(np.float64) - given[key]).mean()
    # The statistics go on changing after a model is saved, so allow for a tenth of a standard deviation.
    return with_them <= max(0.1, without / 2)
