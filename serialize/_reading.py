"""From a path to the agent that is saved there, in whichever layout."""

from pathlib import Path

from stable_baselines3.common.vec_env import VecEnv

from vecenv._types import PathLike
from vecenv.serialize._checkpoint import Agent, read_checkpoint
from vecenv.serialize._legacy import discovery
from vecenv.serialize._legacy.foreign import read_foreign


def read_agent(
    path: PathLike, venv: VecEnv | None = None, statistics: PathLike | None = None, with_buffer: bool = False
) -> Agent:
    """Read a checkpoint or any other known layout, given as its folder or its model file."""
    found = discovery.resolve(Path(path))
    if folder := discovery.checkpoint_folder(found):
        if statistics is not None:
            raise ValueError(f"{folder} is a checkpoint, which has its own statistics. Drop statistics=...")
        return read_checkpoint(folder, with_buffer)
    return read_foreign(found, venv, None if statistics is None else Path(statistics))
