"""Other people's wrappers and habits."""

import _thread
import copy
import pickle
import threading
import time
from functools import partial

import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3

import vecenv
from tests import envs
from tests.conftest import on
from tests.envs import Counter
from tests.oracle import assert_same, play
from tests.serialize.agents import actions_of, bare_env, trained
from vecenv.serialize import load_policy, save_stable_model

COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("clone", COPIERS)
def test_a_copy_of_a_normalizer_lacks_an_attribute_in_the_usual_way(clone):
    twin = clone(vecenv.VecNormalize(vecenv.DummyVecEnv([Counter]), clip_obs=3))
    assert (twin.clip_obs, hasattr(twin, "nothing")) == (3, False)


@pytest.mark.parametrize("clone", COPIERS)
@pytest.mark.parametrize(("algorithm", "layers"), [("PPO", "stack, normalize"), ("SAC", "normalize, stride")])
def test_a_copy_of_a_loaded_policy_plays_the_same(clone, algorithm, layers, tmp_path):
    save_stable_model(tmp_path, trained(algorithm, layers))
    policy = load_policy("auto", tmp_path)
    expected = actions_of(policy, bare_env(algorithm), 12)
    assert_same(actions_of(clone(policy), bare_env(algorithm), 12), expected)


def test_layers_over_supersuit_equal_sb3s_and_are_saved(tmp_path):
    supersuit, pettingzoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")

    class Pair(pettingzoo.ParallelEnv):
        possible_agents, metadata, render_mode = ["a", "b"], {}, None

        def observation_space(self, agent):
            return spaces.Box(0, 9, (4,))

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.agents, self.t = self.possible_agents[:], 0
            return self.step(dict.fromkeys(self.agents, 0))[::4]

        def step(self, actions):
            self.t += 1
            seen = {agent: np.full(4, self.t + action, np.float32) for agent, action in actions.items()}
            return seen, *({agent: copy.copy(each) for agent in seen} for each in (1.0, self.t == 5, False, {}))

    def layered(library):
        venv = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(Pair()), 2, 0, "stable_baselines3")
        return library.VecNormalize(library.VecFrameStack(venv, 2), norm_reward=False)

    ours, theirs = layered(vecenv), layered(sb3)
    assert_same(ours.reset(), theirs.reset())
    for _ in range(9):
        assert_same(*(venv.step(np.array([0, 1, 1, 0]))[:2] for venv in (ours, theirs)))
    assert isinstance(ours.reset_infos, list | dict)
    save_stable_model(tmp_path, vecenv.PPO("MlpPolicy", ours))
    assert load_policy("ppo", tmp_path).predict(np.zeros(4), episode_start=True)[0].shape == ()


@on("dummy", "subproc")
def test_a_big_endian_box_and_a_dict_give_what_sb3_gives(backend):
    for space in (spaces.Box(-1, 1, (3,), np.dtype(">f4")), envs.DICT):
        env_fns = [partial(envs.Sampled, space)] * 2
        ours, theirs = play(backend(env_fns), 9), play(sb3.DummyVecEnv(env_fns), 9)
        assert_same(ours, theirs)
        assert (type(ours[0]), type(ours[1][0])) == (type(theirs[0]), type(theirs[1][0]))


@on("dummy", "subproc")
def test_nan_as_an_info_key(backend):
    [(key, value), _] = play(backend([envs.replacing(4, {float("nan"): np.float32(2)}, at=1)]), 1)[1][3][0].items()
    assert (np.isnan(key), type(value), value) == (True, np.float32, 2)


class SlowOnce(Counter):
    def __init__(self, moment, mark):
        super().__init__()
        self.moment, self.mark = moment, mark

    def linger(self, moment):
        if moment == self.moment and not self.mark.exists():
            self.mark.touch()
            for _ in range(40):
                time.sleep(0.01)

    def step(self, action):
        self.linger("step")
        return super().step(action)

    def reset(self, **kwargs):
        self.linger(self.t and "automatic reset")
        return super().reset(**kwargs)


@pytest.mark.quick
@on("dummy", "subproc", "caller")
@pytest.mark.parametrize("moment", ["step", "automatic reset"])
@pytest.mark.parametrize("library", [vecenv, stable_baselines3])
@pytest.mark.first_stage(moment=["step"], backend=["dummy"])
def test_training_goes_on_after_an_interrupt(backend, moment, library, tmp_path):
    def interrupt():
        while not (tmp_path / "mark").exists():
            time.sleep(0.01)
        _thread.interrupt_main()

    venv = vecenv.make_vec_env(partial(SlowOnce, moment, tmp_path / "mark"), 2, vec_env_cls=backend)
    model = library.PPO("MlpPolicy", vecenv.VecNormalize(venv), n_steps=16, batch_size=32, n_epochs=1)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        model.learn(32)
    before = model.num_timesteps
    if library is not vecenv:  # vecenv's algorithms start new episodes by themselves
        with pytest.raises(RuntimeError, match=r"was interrupted.*Call reset\(\)"):
            model.learn(32, reset_num_timesteps=False)
        model.set_env(model.get_env())
    assert model.learn(32, reset_num_timesteps=False).num_timesteps == before + 32
