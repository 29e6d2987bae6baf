"""Statistics are never guessed."""

import pickle
import shutil
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests import envs
from tests.oracle import assert_same, statistics_of
from tests.serialize.agents import bare_env, trained
from tests.serialize.legacy.old_files import zoo_config
from vecenv.serialize import (
    NormalizePolicy,
    load_model,
    load_policy,
    load_vec_normalize,
    make_eval_env,
    save_stable_model,
)


def far_statistics(path):
    venv = vecenv.VecNormalize(bare_env("PPO"))
    venv.obs_rms.mean += 50
    venv.save(path)
    return venv


def test_a_model_that_was_trained_without_them_never_gets_a_neighbours(tmp_path):
    far_statistics(tmp_path / "vec_normalize.pkl")
    trained("PPO", "bare").save(tmp_path / "plain")
    with pytest.warns(UserWarning, match="another model's, and is not used"):
        assert load_policy("ppo", tmp_path / "plain.zip").vec_normalize is None
    trained("SAC", "bare").save(tmp_path / "plain")
    with pytest.raises(ValueError, match="may be another model's.*statistics=False"):
        load_policy("sac", tmp_path / "plain.zip")
    assert load_policy("sac", tmp_path / "plain.zip", statistics=False).vec_normalize is None


@pytest.mark.parametrize("as_checkpoint", [False, True])
def test_a_named_file_is_the_one_used_by_every_loader(as_checkpoint, tmp_path):
    model = trained(layers="normalize")
    save_stable_model(tmp_path, model) if as_checkpoint else model.save(tmp_path / "model")
    if not as_checkpoint:
        model.get_env().save(tmp_path / "vec_normalize.pkl")
    named = far_statistics(path := tmp_path / "vecnorm.pkl")
    for normalizer in (
        load_vec_normalize(path, bare_env("PPO")),
        load_policy("ppo", tmp_path, statistics=path).vec_normalize,
        NormalizePolicy.load(tmp_path, statistics=path).vec_normalize,
        load_model(tmp_path, bare_env("PPO"), statistics=path).get_env(),
        make_eval_env(tmp_path, bare_env("PPO"), statistics=path),
    ):
        assert_same(statistics_of(normalizer), statistics_of(named))
    assert load_model(tmp_path, bare_env("PPO"), statistics=False).get_vec_normalize_env() is None


def test_statistics_under_another_name_are_named(tmp_path):
    model = trained("SAC", "normalize")
    model.save(tmp_path / "sac")
    model.get_env().save(tmp_path / "vecnorm.pkl")
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(ValueError, match="vecnorm.pkl may be its own"):
        load_policy("sac", tmp_path)


@pytest.fixture
def zoo(tmp_path):
    """As the zoo's training leaves it."""
    model = trained("SAC", "normalize")
    (tmp_path / "Env-v0").mkdir()
    model.save(tmp_path / "Env-v0.zip")
    trained("SAC", "normalize", seed=1).save(tmp_path / "best_model.zip")
    model.save_replay_buffer(tmp_path / "replay_buffer.pkl")
    model.get_env().save(tmp_path / "Env-v0/vecnormalize.pkl")
    (tmp_path / "Env-v0/config.yml").write_text(zoo_config(normalize='"dict(clip_obs=np.inf)"', env_kwargs="{size: 3}"))
    return model


def test_a_zoo_folder_is_read_whole(zoo, tmp_path):
    with pytest.warns(UserWarning, match="env_kwargs.*size"):
        model = load_model(tmp_path, bare_env("SAC"), replay_buffer=True)
    assert_same(model.policy.parameters_to_vector(), zoo.policy.parameters_to_vector())
    assert model.replay_buffer.pos == zoo.replay_buffer.pos > 0
    shutil.move(tmp_path / "Env-v0.zip", tmp_path / "Env-v0 (1).zip")
    with pytest.raises(ValueError, match="vecnormalize.pkl may be its own"):
        load_policy("sac", tmp_path / "Env-v0 (1).zip")


def test_changed_observation_bounds_are_taken_from_venv(tmp_path):
    trained(layers="bare").save(tmp_path / "model")
    model = load_model(tmp_path, envs.Sampled(spaces.Box(-9, 9, (3,)), envs.CONTINUOUS))
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 48


def test_a_transposed_array_keeps_its_axes(tmp_path):
    env_fns = [partial(envs.Sampled, spaces.Box(-1, 1, (3, 2, 4)))]
    venv = vecenv.VecNormalize(vecenv.DummyVecEnv(env_fns))
    venv.obs_rms.mean = np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2)
    (tmp_path / "own.pkl").write_bytes(pickle.dumps(venv, 5))
    assert_same(vecenv.VecNormalize.load(tmp_path / "own.pkl", venv.venv).obs_rms.mean, venv.obs_rms.mean)
