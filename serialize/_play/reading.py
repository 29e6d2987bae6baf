"""From a path to the agent that is saved there, in whichever layout."""

from collections.abc import Sequence
from typing import Any, Literal

from stable_baselines3.common.vec_env import VecEnv

from vecenv._data.types import PathLike
from vecenv._files.reading import as_path, open_file
from vecenv.serialize._checkpoint import replay_buffers
from vecenv.serialize._checkpoint.agent import Agent, read_checkpoint
from vecenv.serialize._checkpoint.folder import REPLAY_BUFFER
from vecenv.serialize._checkpoint.layers import IgnoredLayer, names_of
from vecenv.serialize._legacy import discovery
from vecenv.serialize._legacy.foreign import read_foreign, read_statistics
from vecenv.wrappers._transforms.normalize import Normalize

#: The file of the statistics; False for none; None for those that were saved with the model.
Statistics = PathLike | Literal[False] | None


def read_agent(
    path: PathLike,
    venv: VecEnv | None = None,
    statistics: Statistics = None,
    with_buffer: bool = False,
    custom_objects: dict[str, Any] | None = None,
    ignore_layers: Sequence[IgnoredLayer] = (),
    trust_code: bool = False,
) -> Agent:
    """Read a checkpoint or any other known layout, given as its folder or its model file."""
    if not isinstance(trust_code, bool):
        raise TypeError(f"trust_code must be True or False, not {trust_code!r}.")
    found = discovery.resolve(as_path(path))
    named = statistics if statistics is None or statistics is False else as_path(statistics)
    if folder := discovery.checkpoint_folder(found):
        agent = read_checkpoint(folder, [REPLAY_BUFFER] if with_buffer else [], trust_code=trust_code)
        transforms = agent.pipeline.transforms
        slots = [position for position, each in enumerate(transforms) if isinstance(each, Normalize)]
        if named is False:
            agent.wrapper_statistics = agent.doubt = None
            ignore_layers = [*ignore_layers, "NormalizeObservation"]
            agent.pipeline.transforms = [each for each in transforms if not isinstance(each, Normalize)]
        elif named and len(slots) != 1:
            raise ValueError(f"{folder} has {len(slots)} normalizers, so {named} has no one place. Drop statistics=...")
        elif named:
            transforms[slots[0]] = read_statistics(named, None)
    else:
        agent = read_foreign(found, venv, named)
        if with_buffer and agent.buffer_file:
            with open_file(agent.buffer_file) as file:
                agent.replay_buffer = replay_buffers.read(agent.buffer_file, file, None, trust_code)
    agent.archive.custom_objects, agent.archive.trust_code = custom_objects or {}, trust_code
    agent.pipeline.ignore(ignore_layers)
    agent.ignored = names_of(ignore_layers)
    return agent
