from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecenv
from tests import envs
from tests.conftest import on


@on("dummy", "packed", "ray")
@pytest.mark.parametrize(
    "env_fn", [envs.cartpole, partial(envs.pendulum, max_episode_steps=9), partial(envs.Sampled, envs.DICT)]
)
@pytest.mark.parametrize("seed", [4, [7, 1, 7]])
def test_it_equals_sync_vector_env(backend, env_fn, seed):
    ours, theirs = (
        vecenv.GymnasiumVectorEnv(backend([env_fn] * 3)),
        SyncVectorEnv([env_fn] * 3, autoreset_mode=AutoresetMode.SAME_STEP),
    )
    assert (ours.observation_space, ours.action_space, ours.metadata) == (
        theirs.observation_space,
        theirs.action_space,
        theirs.metadata,
    )
    assert data_equivalence(ours.reset(seed=seed), theirs.reset(seed=seed), exact=True)
    theirs.action_space.seed(0)
    for _ in range(40):
        actions = theirs.action_space.sample()
        assert data_equivalence(ours.step(actions), theirs.step(actions), exact=True)


def test_gymnasiums_wrappers_and_calls_work_over_layers():
    view = vecenv.GymnasiumVectorEnv(vecenv.VecFrameStack(vecenv.DummyVecEnv([envs.Counter] * 2), 2))
    view.set_attr("length", [2, 3])
    assert (view.get_attr("length"), view.call("add", 1, b=1)) == ((2, 3), (2, 2))
    wrapped = gym.wrappers.vector.RecordEpisodeStatistics(view)
    wrapped.reset(seed=0)
    *_, terminated, truncated, infos = [wrapped.step(np.zeros(2, int)) for _ in range(2)][-1]
    assert (terminated.tolist(), truncated.any(), infos["episode"]["r"][0]) == ([True, False], False, 3)
    assert infos["final_obs"][0].tolist() == [1, 1, 1, 2, 2, 2]
    wrapped.close()
    assert view.venv.closed
