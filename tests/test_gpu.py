"""The promises hold on a machine with a GPU, where SB3's `device="auto"` means CUDA."""

import warnings
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

import vecenv
from tests.envs import CONTINUOUS, DICT, IMAGE, Sampled, cartpole, pendulum
from tests.oracle import assert_same, run_script, weights_of
from tests.serialize.agents import bare_env, trained
from tests.serialize.resuming import scripts
from tests.vecenv.algorithms.models import ACTIONS, CONTRIB_ACTIONS, assert_like_stock, build
from vecenv.rollout import AsyncPPO, AsyncSAC
from vecenv.serialize import NormalizePolicy, export_onnx, load_model, load_policy, resumable_learn, save_stable_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and -m gpu")]
_RUNS = ["PPO Pendulum-v1", "SAC Pendulum-v1", "TD3 Pendulum-v1", "RecurrentPPO CartPole-v1"]


def _learn(model):
    assert model.device.type == "cuda"
    return [model.learn(48).predict(model.env.reset())[0], torch.cuda.get_rng_state()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in (*ACTIONS, *CONTRIB_ACTIONS, "TRPO")),
        ("PPO", {"env_fn": partial(Sampled, IMAGE), "backend": vecenv.SubprocVecEnv}),
        ("SAC", {"env_fn": partial(Sampled, DICT, CONTINUOUS), "use_sde": True}),
    ],
)
def test_the_default_path_has_sb3s_bits(name, options):
    assert_like_stock(name, _learn, **options)


def test_the_frame_buffer_gives_sb3s_weights():
    def weights(buffer_class):
        venv = vecenv.VecFrameStack(vecenv.DummyVecEnv([partial(Sampled, IMAGE)]), 4)
        return weights_of(
            vecenv.DQN("CnnPolicy", venv, seed=0, replay_buffer_class=buffer_class, **scripts.OFF).learn(60)
        )

    assert_same(weights(vecenv.FrameStackReplayBuffer), weights(None))


def test_with_fused_device_auto_means_the_cpu_unless_there_are_images(tmp_path):
    vecenv.SAC("MlpPolicy", pendulum(), fused=True).save(tmp_path / "model")
    assert vecenv.SAC.load(tmp_path / "model", pendulum(), fused=True).learn(110)._fast.fused()
    assert vecenv.PPO("CnnPolicy", Sampled(IMAGE), fused=True).device.type == "cuda"
    with pytest.warns(UserWarning, match='device="cpu"'):
        assert vecenv.A2C("MlpPolicy", cartpole(), device="cuda", fused=True).learn(10).device.type == "cuda"


@pytest.mark.parametrize("kind", [vecenv.PPO, vecenv.SAC, vecenv.DQN])
def test_a_model_from_the_gpu_goes_on_fused(kind, tmp_path):
    model = build(kind).learn(48)
    save_stable_model(tmp_path, model, replay_buffer=kind is not vecenv.PPO)
    loaded = load_model(tmp_path, model.env, fused=True)
    assert_same(weights_of(loaded), weights_of(model))
    assert loaded.learn(48)._fast.fused()


@pytest.mark.parametrize(
    ("algorithm", "layers", "space", "settings"),
    [
        ("PPO", "stack, normalize", "vector", {"use_sde": True}),
        ("DQN", "stack", "image", {}),
        ("SAC", "stack, some keys", "dict", {}),
        ("RecurrentPPO", "stack, normalize", "vector", {}),
    ],
)
def test_it_plays_on_either_device_trains_on_and_exports(algorithm, layers, space, settings, tmp_path):
    model = trained(algorithm, layers, space, **settings)
    assert model.device.type == "cuda"
    save_stable_model(tmp_path, model)
    observations, starts = bare_env(algorithm, space, 3).reset(), np.ones(3, bool)
    on_cpu, on_gpu = (load_policy("auto", tmp_path, device=device) for device in ("cpu", "cuda"))
    expected, _ = on_cpu.predict(observations, None, starts, deterministic=True)
    for policy in (on_gpu, NormalizePolicy(model, model.get_env())):
        np.testing.assert_allclose(policy.predict(observations, None, starts, True)[0], expected, atol=1e-3)
    assert load_model(tmp_path, bare_env(algorithm, space, 3)).learn(48).device.type == "cuda"
    pytest.importorskip("onnxruntime")
    export_onnx(tmp_path, tmp_path / "policy.onnx")  # which compares the file with the policy


@pytest.mark.parametrize("name", _RUNS)
def test_a_killed_run_goes_on_exactly(name, tmp_path):
    unbroken = scripts.build(name).learn(192)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(new episodes|cannot save)")
        resumed = scripts.stop_and_go(partial(scripts.build, name), 192, tmp_path, [70, 140])
    assert resumed.device.type == "cuda"
    assert_same(weights_of(resumed), weights_of(unbroken))


@pytest.mark.parametrize("name", _RUNS)
def test_a_run_goes_on_where_there_is_no_gpu_and_back(name, tmp_path, monkeypatch):
    with pytest.raises(scripts.Killed):
        resumable_learn(scripts.build(name), 256, tmp_path / "run", save_freq=30, callback=scripts.KillAt(70))
    code = f"""
        import pytest
        from tests.serialize.resuming.scripts import KillAt, Killed, build
        from vecenv.serialize import resumable_learn

        model = build({name!r})
        with pytest.raises(Killed):
            resumable_learn(model, 256, "run", save_freq=30, callback=KillAt(140))
        print(model.device)
    """
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        assert run_script(tmp_path, code, fresh=True).stdout == "cpu\n"
    steps = []
    model = resumable_learn(
        scripts.build(name),
        256,
        tmp_path / "run",
        callback=lambda seen, _: not steps.append(seen["self"].num_timesteps),
    )
    assert (model.device.type, steps[0] > 100, steps[-1]) == ("cuda", True, 256)


@pytest.mark.parametrize(("kind", "settings"), [(AsyncPPO, scripts.ON), (AsyncSAC, scripts.OFF)])
def test_asynchronous_algorithms_train(kind, settings):
    with closing(vecenv.make_vec_env("Pendulum-v1", 4, vec_env_cls=vecenv.SubprocVecEnv)) as venv:
        model = kind("MlpPolicy", vecenv.VecNormalize(venv), **settings)
        before = weights_of(model)
        after = weights_of(model.learn(128))
    assert model.device.type == "cuda"
    assert any((before[name] != after[name]).any() for name in before)
