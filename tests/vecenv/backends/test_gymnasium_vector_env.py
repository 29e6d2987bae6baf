from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import vecenv
from tests import envs
from tests.conftest import each_on, on

_DICT = partial(envs.Sampled, envs.DICT)


@each_on("env_fn", [envs.cartpole, partial(envs.pendulum, max_episode_steps=9), _DICT], "dummy", "packed", ray=[_DICT])
@pytest.mark.parametrize(("mode", "seed"), list(zip(AutoresetMode, [4, [7, 1, 7], 4])))
@pytest.mark.first_stage(backend=["dummy"])
def test_it_equals_sync_vector_env(backend, env_fn, mode, seed):
    ours = vecenv.GymnasiumVectorEnv(backend([env_fn] * 3), autoreset_mode=mode)
    theirs = SyncVectorEnv([env_fn] * 3, autoreset_mode=mode)
    assert (ours.observation_space, ours.action_space, ours.metadata) == (
        theirs.observation_space,
        theirs.action_space,
        theirs.metadata,
    )
    assert_alike(ours, theirs, seed)
    assert ours.np_random_seed == theirs.np_random_seed


def assert_alike(ours, theirs, seed, interrupt=True):
    assert data_equivalence(ours.reset(seed=seed), theirs.reset(seed=seed), exact=True)
    theirs.action_space.seed(0)
    for step in range(40):
        actions = theirs.action_space.sample()
        result = theirs.step(actions)
        assert data_equivalence(ours.step(actions), result, exact=True)
        mask = (result[2] | result[3]) & (theirs.autoreset_mode is AutoresetMode.DISABLED)
        mask[1] |= interrupt and step % 11 == 3
        if mask.any():
            assert data_equivalence(*(each.reset(options={"reset_mask": mask}) for each in (ours, theirs)), exact=True)


@on("packed")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    "space", [gym.spaces.Dict(a=gym.spaces.Dict(b=envs.VECTOR), c=gym.spaces.Text(4)), gym.spaces.Sequence(envs.VECTOR)]
)
@pytest.mark.extended
def test_nested_spaces_and_those_of_no_fixed_size(backend, mode, space):
    env_fns = [partial(envs.Sampled, space)] * 3
    assert_alike(
        vecenv.GymnasiumVectorEnv(backend(env_fns), autoreset_mode=mode), SyncVectorEnv(env_fns, autoreset_mode=mode), 0
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_works_over_layers(mode):
    env_fns = [partial(envs.Counter, length) for length in (2, 3, 6)]
    ours = vecenv.GymnasiumVectorEnv(vecenv.VecFrameStack(vecenv.DummyVecEnv(env_fns), 1), autoreset_mode=mode)
    assert_alike(ours, SyncVectorEnv(env_fns, autoreset_mode=mode), 0, interrupt=False)
    with pytest.raises(ValueError, match="Over layers"):
        ours.reset(options={"reset_mask": np.array([False, False, True])})


def test_gymnasiums_observation_wrappers_run_in_next_step_mode():
    view = vecenv.GymnasiumVectorEnv(vecenv.DummyVecEnv([envs.cartpole] * 2), autoreset_mode=AutoresetMode.NEXT_STEP)
    ours, theirs = map(gym.wrappers.vector.NormalizeObservation, (view, SyncVectorEnv([envs.cartpole] * 2)))
    assert data_equivalence(ours.reset(seed=0), theirs.reset(seed=0), exact=True)
    assert all(data_equivalence(ours.step(np.ones(2, int)), theirs.step(np.ones(2, int)), True) for _ in range(30))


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
