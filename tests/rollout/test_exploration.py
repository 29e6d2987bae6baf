"""Collectors explore as the algorithm does, and the asynchronous algorithms look to callbacks as SB3's do."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

import vecenv
from tests import envs
from tests.conftest import on
from tests.oracle import ROOT, assert_same
from vecenv.rollout import AsyncOffPolicyMixin, AsyncOnPolicyMixin, AsyncPPO, AsyncSAC, Fragment, RolloutCollector


class Still(envs.Counter):
    """Always looks the same, so that actions differ only by exploration."""

    def __init__(self):
        super().__init__(6)
        self.action_space = spaces.Box(-20, 20, (1,))

    def observe(self):
        return np.ones(3, np.float32)


def actions_of(model, n_steps=24, **options):
    with RolloutCollector(model.env, model, fragment_length=12, **options) as collector:
        return np.array([fragment.actions[:, 0] for fragment in collector.collect(n_steps)])


def test_action_noise_is_each_environments_own_and_starts_again_with_the_episode():
    drift = OrnsteinUhlenbeckActionNoise(np.ones(1), np.zeros(1), theta=1, dt=0.1)
    model = vecenv.TD3(
        "MlpPolicy", vecenv.DummyVecEnv([Still] * 2), action_noise=drift, learning_starts=0, buffer_size=9
    )
    added = actions_of(model) - actions_of(model, deterministic=True)
    assert np.allclose(added, np.tile(20 * (1 - 0.9 ** np.arange(1, 7)), (2, 2)), atol=1e-3)


def test_actions_are_random_until_learning_starts():
    model = vecenv.TD3("MlpPolicy", vecenv.DummyVecEnv([Still] * 2), learning_starts=24, buffer_size=9)
    assert [len(set(row)) for row in actions_of(model, 48)] == [12, 12, 1, 1]


def test_gsde_draws_its_noise_again():
    model = vecenv.PPO("MlpPolicy", vecenv.DummyVecEnv([Still] * 2), use_sde=True, sde_sample_freq=4)
    assert [np.flatnonzero(np.diff(row)).tolist() for row in actions_of(model)] == [[3, 7]] * 2


def test_memory_follows_what_is_held_and_not_the_number_of_environments():
    def peak(n_envs):
        space = spaces.Box(0, 255, (20_000,), np.uint8)
        venv = vecenv.DummyVecEnv(
            [partial(envs.Sampled, space, length=length) for length in [200] + [2] * (n_envs - 1)]
        )
        for env in venv.envs:
            env.source.sample = lambda: np.zeros(20_000, np.uint8)
        tracemalloc.start()
        with RolloutCollector(venv, lambda batch: np.zeros(len(batch), int)) as collector:
            next(fragment for fragment in collector.collect() if fragment.env_id == 0)
        result = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return result

    assert peak(16) < 3 * 200 * 20_000


def test_a_fragment_keeps_keys_that_are_numbers(tmp_path):
    venv = vecenv.DummyVecEnv([partial(envs.Sampled, spaces.Dict({0: envs.VECTOR, 1: envs.VECTOR}))])
    fragment = next(RolloutCollector(venv, lambda _: [0]).collect())
    fragment.save(tmp_path / "fragment.zip")
    assert_same(Fragment.load(tmp_path / "fragment.zip").observations, fragment.observations)
    stored = Fragment.load(ROOT / "tests/fixtures/fragment_v2.zip")
    assert {key: part.shape for key, part in stored.observations.items()} == {0: (7, 3), 1: (7, 3)}


@on("dummy", "subproc")
def test_callbacks_see_the_values_of_the_steps_that_they_are_told_of(backend):
    def check(variables, _):
        model = variables["self"]
        assert_same(variables["obs_tensor"].numpy(), model._last_obs)
        with torch.no_grad():
            values, log_probs, _ = model.policy.evaluate_actions(
                variables["obs_tensor"], torch.tensor(variables["actions"])
            )
        assert np.allclose(
            [values.ravel(), log_probs], [variables["values"].ravel(), variables["log_probs"]], atol=1e-5
        )
        assert_same(variables["clipped_actions"], variables["actions"].clip(-2, 2))
        assert np.abs(variables["new_obs"] - model._last_obs)[:, :2].max() < 0.5  # the same pendulum, a moment later
        return True

    venv = vecenv.VecCheckNan(backend([lambda: envs.Jittery(envs.pendulum())] * 3))
    assert AsyncPPO("MlpPolicy", venv, n_steps=16, batch_size=48).learn(96, check).num_timesteps == 96


def test_vec_check_nan_still_checks():
    venv = vecenv.VecCheckNan(vecenv.DummyVecEnv([envs.replacing(1, np.nan)]), raise_exception=True)
    with pytest.raises(ValueError, match="found nan in rewards"):
        AsyncPPO("MlpPolicy", venv).learn(8)


class Doubling(sb3.SAC):
    def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
        super()._store_transition(buffer, action, new_obs, 2 * reward, dones, infos)


class Early(AsyncSAC):
    def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
        super()._store_transition(buffer, action, new_obs, 2 * reward, dones, infos)


@pytest.mark.parametrize("kind", [Early, type("Late", (AsyncOffPolicyMixin, Doubling), {})])
def test_a_subclasss_store_transition_runs(kind):
    model = kind("MlpPolicy", vecenv.DummyVecEnv([Still] * 2), buffer_size=20).learn(8)
    assert model.replay_buffer.rewards[:4, 0].tolist() == [2, 4, 6, 8]


def test_what_cannot_work_is_refused_before_the_first_step():
    venv = vecenv.DummyVecEnv([Still])
    with pytest.raises(TypeError, match="cannot step some environments alone"):
        AsyncPPO("MlpPolicy", sb3.common.vec_env.VecFrameStack(venv, 2))
    with pytest.raises(TypeError, match="cannot fill a RecurrentRolloutBuffer"):
        type("Async", (AsyncOnPolicyMixin, sb3_contrib.RecurrentPPO), {})("MlpLstmPolicy", venv)
    with pytest.raises(ValueError, match="n-step returns"):
        AsyncSAC("MlpPolicy", venv, n_steps=2, buffer_size=9)
    with pytest.raises(ValueError, match="EvalCallback cannot evaluate on the training environment"):
        AsyncPPO("MlpPolicy", venv).learn(8, [EvalCallback(venv)])
