"""Where SB3 is silently wrong about a space, vecenv is right or refuses."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import vecenv
from tests.envs import VECTOR, Sampled, Strict
from tests.oracle import assert_same, weights_of
from vecenv.serialize import load_model, load_policy, save_stable_model

COUNTS = spaces.Box(0, 200, (2,), np.uint8)
SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


def bare(space=COUNTS, action_space=None, kind=Sampled):
    return vecenv.DummyVecEnv([partial(kind, space, action_space)] * 2)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "layers",
    [vecenv.VecNormalize, vec_env.VecNormalize, lambda venv: vecenv.VecFrameStack(vecenv.VecNormalize(venv), 2)],
)
def test_ppo_trains_on_the_normalized_integers_that_it_acted_on(layers, fused):
    acted = []
    model = vecenv.PPO("MlpPolicy", layers(bare()), fused=fused, **SMALL)
    model.learn(16, lambda *_: acted.append(model._last_obs) or True)
    assert_same(model.rollout_buffer.observations, np.swapaxes(acted, 0, 1).reshape(16, -1))
    assert (model.rollout_buffer.observations % 1).any()


@pytest.mark.parametrize("n_stack", [1, 2])
def test_an_off_policy_algorithm_gets_the_weights_that_it_would_on_floats(n_stack):
    def weights(dtype):
        def make():
            env = Sampled(COUNTS)
            env.observation_space = spaces.Box(0, 200, (2,), dtype)
            return env

        venv = vecenv.VecNormalize(vecenv.DummyVecEnv([make]))
        venv = vecenv.VecFrameStack(venv, n_stack) if n_stack > 1 else venv
        model = vecenv.DQN("MlpPolicy", venv, learning_starts=10, buffer_size=50, seed=0).learn(40)
        return np.concatenate([each.ravel() for each in weights_of(model).values()])

    np.testing.assert_allclose(weights(np.int32), weights(np.float32), atol=1e-5)


def test_a_model_that_was_trained_on_the_integer_space_opens_and_plays_as_it_did(tmp_path):
    venv = vec_env.VecFrameStack(vec_env.VecNormalize(bare()), 2)
    model = sb3.PPO("MlpPolicy", venv, **SMALL).learn(16)
    model.save(tmp_path / "model.zip")
    venv.venv.save(tmp_path / "vec_normalize.pkl")
    save_stable_model(tmp_path / "checkpoint", model)
    loaded = vecenv.VecFrameStack(vecenv.VecNormalize.load(tmp_path / "vec_normalize.pkl", bare()), 2)
    assert vecenv.PPO.load(tmp_path / "model.zip", loaded).observation_space.dtype == np.uint8
    venv.venv.training = False
    given, raw = venv.reset(), venv.venv.get_original_obs()
    for path in (tmp_path / "model.zip", tmp_path / "checkpoint"):
        assert_same(load_policy("ppo", path).predict(raw, None, [True] * 2)[1][0][0], given)
        assert load_model(path, bare()).learn(16).observation_space.dtype == np.float32
    with pytest.raises(ValueError, match="would round.*vecenv.VecNormalize"):
        vecenv.VecFrameStack(vec_env.VecNormalize(bare()), 2)


@pytest.mark.parametrize(
    "action_space",
    [spaces.Discrete(3, start=-1), spaces.Box(0, 3, (2,), int), spaces.MultiDiscrete([200, 200], np.uint8)],
)
def test_actions_that_sb3_would_get_wrong_are_refused_with_the_layer_named(action_space):
    with pytest.raises((ValueError, RuntimeError), match="VecFlattenSpaces"):
        vecenv.PPO("MlpPolicy", bare(VECTOR, action_space))


def test_an_old_model_with_a_start_still_loads(tmp_path):
    sb3.PPO("MlpPolicy", bare(VECTOR, spaces.Discrete(3, start=-1))).save(tmp_path / "old")
    assert vecenv.PPO.load(tmp_path / "old").predict(VECTOR.sample())[0] in range(3)


EITHER = spaces.OneOf([spaces.Discrete(3, start=2), spaces.Box(1, 2, (2,))])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Dict([((0, 1), VECTOR), ((0, 2), spaces.Discrete(2))]),
        spaces.Dict([(np.int64(3), VECTOR), (np.int64(4), VECTOR)]),
        spaces.MultiDiscrete([200, 200], np.uint8),
        spaces.Box(-1, 3, (2,), np.int32),
        EITHER,
        spaces.Dict(either=EITHER, other=VECTOR),
    ],
    ids=["tuple keys", "NumPy keys", "uint8 choices", "integer box", "one of", "one of in a dict"],
)
def test_it_trains_saves_and_plays(space, tmp_path):
    venv = vecenv.VecFlattenSpaces(bare(space, space, Strict))
    policy = "MultiInputPolicy" if isinstance(venv.observation_space, spaces.Dict) else "MlpPolicy"
    save_stable_model(tmp_path, vecenv.PPO(policy, venv, **SMALL).learn(16))
    loaded = load_policy("ppo", tmp_path)
    assert space.contains(loaded.predict(space.sample())[0])
    assert evaluate_policy(loaded, bare(space, space, Strict), 2, return_episode_rewards=True, warn=False)[1] == [7, 7]


class LastPays(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(choice=spaces.Discrete(30), x=spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), float(action["choice"] == 29), True, False, {}


def test_every_option_of_a_mixed_action_is_as_likely_and_is_learnt(tmp_path):
    venv = vecenv.VecFlattenSpaces(vecenv.DummyVecEnv([LastPays] * 16))
    model = vecenv.PPO("MlpPolicy", venv, n_steps=32, batch_size=256, learning_rate=3e-3, seed=0)
    tried = [each["choice"] for each in venv.transform_actions(model.predict(np.zeros((9000, 1)))[0], None)]
    assert 230 < np.bincount(tried).min() <= np.bincount(tried).max() < 370
    save_stable_model(tmp_path, model.learn(2048))
    assert load_policy("ppo", tmp_path).predict(np.zeros(1), deterministic=True)[0]["choice"] == 29


def test_a_checkpoint_of_the_first_encoding_keeps_it(tmp_path):
    model = vecenv.PPO("MlpPolicy", vecenv.VecFlattenSpaces(vecenv.DummyVecEnv([LastPays]), encoding=1), **SMALL)
    save_stable_model(tmp_path, model)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["layers"][0]["encoding"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert load_model(tmp_path, LastPays()).learn(8).action_space.high.max() == 1


def test_a_stack_of_small_colour_images_keeps_its_channels_first(tmp_path):
    space = spaces.Dict(small=spaces.Box(0, 255, (4, 7, 7, 3), np.uint8), view=spaces.Box(0, 255, (9, 8, 3), np.uint8))
    flat = {"features_extractor_class": sb3.common.torch_layers.FlattenExtractor}
    model = vecenv.PPO("MlpPolicy", vecenv.VecFlattenSpaces(bare(space["small"])), policy_kwargs=flat, **SMALL)
    save_stable_model(tmp_path, model.learn(16))
    assert (
        model.observation_space.shape
        == load_model(tmp_path, bare(space["small"])).observation_space.shape
        == (12, 7, 7)
    )
    assert load_policy("ppo", tmp_path).predict(space["small"].sample())[0].shape == ()
    both = vecenv.PPO._wrap_env(vecenv.VecFlattenSpaces(bare(space))).reset()
    assert (both["small"].shape, both["view"].shape) == ((2, 12, 7, 7), (2, 3, 9, 8))
