"""A user's own layer, and a user's subclass of ours, work on every path."""

import collections
import functools
import pathlib
import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import vec_env as sb3

import vecenv
from tests.envs import Counter
from tests.oracle import assert_same, play, statistics_of
from tests.serialize.agents import actions_of, bare_env, trained
from vecenv.rollout import AsyncPPO
from vecenv.serialize import load_model, load_policy, save_stable_model
from vecenv.wrappers import Layer


class Squares(Layer):
    def __init__(self, venv):
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (2 * venv.observation_space.shape[0],)))

    def transform_observations(self, observations, env_ids):
        return np.concatenate([observations, observations**2], 1)


def test_a_new_layer_trains_collects_saves_loads_and_plays(tmp_path):
    model = vecenv.PPO("MlpPolicy", vecenv.VecNormalize(Squares(bare_env("PPO"))), n_steps=32).learn(64)
    save_stable_model(tmp_path, model)
    model = load_model(tmp_path, Squares(bare_env("PPO")), algorithm=AsyncPPO).learn(64, reset_num_timesteps=False)
    assert model.num_timesteps == 128
    save_stable_model(tmp_path, model)
    venv = Squares(bare_env("PPO"))
    assert_same(actions_of(load_policy("ppo", tmp_path, venv), venv, 20), actions_of(model, model.get_env(), 20))
    with pytest.raises(ValueError, match="Squares.*venv must supply it"):
        load_policy("ppo", tmp_path)


def test_one_method_serves_resets_steps_terminal_observations_and_recv():
    results = play(Squares(vecenv.DummyVecEnv([partial(Counter, 2)] * 2)), 2)
    assert results[0].shape == (2, 6)
    assert results[2][3][1]["terminal_observation"].tolist() == [2, 2, 2, 4, 4, 4]
    venv = Squares(vecenv.DummyVecEnv([partial(Counter, 2)] * 2))
    venv.reset()
    for expected in results[1:]:
        venv.send([0, 0])
        assert_same(venv.recv(2)[:4], expected)


def _negated(method):
    @functools.wraps(method)
    def wrapper(self):
        result = method(self)
        return (-result[0], *result[1:]) if isinstance(result, tuple) else -result

    return wrapper


class Decorated(vecenv.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    @_negated
    def step_wait(self):
        return self.venv.step_wait()


class Clipping(vecenv.VecEnvWrapper):
    def reset(self):
        return self.venv.reset().clip(-1, 1)

    def step_wait(self):
        return self.venv.step_wait()


class Contrary(vecenv.VecNormalize):
    def step_async(self, actions):
        super().step_async(-actions)


class Mirror(Layer):
    def transform_step(self, step, env_ids):
        return step._replace(observations=-step.observations)


class LateMirror(Layer):
    steps = 0

    def transform_step(self, step, env_ids):
        self.steps += 1
        step.observations[:] *= -1 if self.steps == 12 else 1
        return step


@pytest.mark.parametrize("layer", [Decorated, Clipping, Contrary, Mirror, LateMirror])
def test_a_layer_that_may_change_observations_is_needed_at_play(layer, tmp_path):
    save_stable_model(tmp_path, trained(layers=layer))
    with pytest.raises(ValueError, match=f"{layer.__name__}.*venv must supply it"):
        load_policy("ppo", tmp_path)
    assert load_policy("ppo", tmp_path, ignore_layers=[layer]).predict(np.zeros(3))[0].shape == (2,)


def test_a_save_runs_no_code_of_a_layer(tmp_path):
    class Logging(Clipping):
        def step_wait(self):
            (tmp_path / "log").write_text("stepped")
            return super().step_wait()

    save_stable_model(tmp_path / "saved", vecenv.PPO("MlpPolicy", Logging(vecenv.make_vec_env("CartPole-v1"))))
    assert not (tmp_path / "log").exists()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_layer_that_changed_no_observation_is_not_needed_at_play(tmp_path):
    class Counting(Layer):
        steps = 0

        def transform_step(self, step, env_ids):
            self.steps += 1
            return step._replace(rewards=step.rewards + np.random.rand())

    model = trained(layers=Counting)
    before = model.get_env().steps, pickle.dumps(np.random.get_state())
    save_stable_model(tmp_path, model)
    assert (model.get_env().steps, pickle.dumps(np.random.get_state())) == before
    assert_same(actions_of(load_policy("ppo", tmp_path), bare_env("PPO"), 9), actions_of(model, model.get_env(), 9))


def test_unnormalize_obs_is_a_pure_function():
    class Curious(DQN):
        def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
            for info in infos:
                if "terminal_observation" in info:
                    self.get_vec_normalize_env().unnormalize_obs(info["terminal_observation"])
            super()._store_transition(buffer, action, new_obs, reward, dones, infos)

    venv = vecenv.VecFrameStack(vecenv.VecNormalize(vecenv.DummyVecEnv([Counter, partial(Counter, 10)])), 2)
    buffer = Curious("MlpPolicy", venv, buffer_size=100).learn(40).replay_buffer
    assert buffer.next_observations[buffer.dones > 0][:, ::3].tolist() == [[4, 5], [4, 5], [9, 10]] * 2


def _absolute(base):
    class Absolute(base):
        def _update_reward(self, reward):
            super()._update_reward(np.abs(reward) * 3)

    return Absolute(vecenv.DummyVecEnv([Counter] * 2))


def test_recv_runs_a_subclasss_update_of_returns():
    ours, theirs = _absolute(vecenv.VecNormalize), _absolute(sb3.VecNormalize)
    play(theirs, 7)
    ours.reset()
    for _ in range(7):
        ours.send([0, 0])
        ours.recv(2)
    assert_same(statistics_of(ours), statistics_of(theirs))


def test_send_refuses_to_skip_an_overridden_step():
    venv = Contrary(vecenv.DummyVecEnv([Counter] * 2))
    venv.reset()
    with pytest.raises(TypeError, match=r"Contrary overrides step_async\(\).*transform_actions"):
        venv.send(np.zeros(2))


def test_a_subclasss_formula_is_applied_to_a_replay_buffers_stacks():
    class Squashing(vecenv.VecNormalize):
        def _normalize_obs(self, obs, obs_rms):
            return np.tanh(obs)

    normalizer = Squashing(vecenv.DummyVecEnv([Counter]))
    buffer = DQN("MlpPolicy", vecenv.VecFrameStack(normalizer, 2), buffer_size=20).learn(8).replay_buffer
    assert_same(normalizer.normalize_obs(buffer.observations[2, 0]), np.tanh(np.float32([1, 1, 1, 2, 2, 2])))


class Hoarding(vecenv.VecNormalize):
    pass


def test_a_subclass_loads_its_own_file(tmp_path):
    venv = Hoarding(vecenv.DummyVecEnv([Counter]))
    venv.generator = np.random.default_rng(3)
    venv.kept = [
        {1, "a"},
        frozenset([2]),
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        pathlib.Path("a/b"),
    ]
    venv.save(tmp_path / "own.pkl")
    loaded = vecenv.VecNormalize.load(tmp_path / "own.pkl", vecenv.DummyVecEnv([Counter]))
    assert [(type(each), each) for each in loaded.kept] == [(type(each), each) for each in venv.kept]
    assert loaded.generator.random() == venv.generator.random()


def test_a_class_with_the_name_of_a_librarys_is_not_taken_for_it(tmp_path):
    monitor = type("VecMonitor", (Layer,), {"reset": lambda self: self.venv.reset()})
    save_stable_model(tmp_path, vecenv.PPO("MlpPolicy", monitor(vecenv.make_vec_env("CartPole-v1"))))
    with pytest.raises(ValueError, match=r"Training used \S+\.VecMonitor"):
        load_policy("ppo", tmp_path)
