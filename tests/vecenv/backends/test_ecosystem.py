"""Real algorithms and tools, with stock SB3 as the oracle."""

import copy
import pickle
from functools import cache, partial

import numpy as np
import pytest
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.envs import BitFlippingEnv

import vecenv
from tests import envs
from tests.conftest import QUICKEST, each_on, on
from tests.oracle import assert_same, play, statistics_of, weights_of

_OFF = {"learning_starts": 40, "batch_size": 16, "buffer_size": 500}
_ON = {"n_steps": 32, "batch_size": 32, "n_epochs": 2}
_RUNS = {
    "PPO": (partial(PPO, "MlpPolicy", **_ON), partial(envs.pendulum, max_episode_steps=20)),
    "SAC": (partial(SAC, "MlpPolicy", **_OFF), partial(envs.pendulum, max_episode_steps=20)),
    "DQN": (partial(DQN, "MlpPolicy", **_OFF), envs.cartpole),
    "MaskablePPO": (partial(MaskablePPO, "MlpPolicy", **_ON), partial(envs.Sampled, envs.VECTOR)),
    "RecurrentPPO": (
        partial(RecurrentPPO, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 8}, **_ON),
        envs.cartpole,
    ),
}


def _train(algorithm, venv, library):
    venv = library.VecNormalize(library.VecFrameStack(venv, 3))
    return weights_of(algorithm(venv, seed=1).learn(250)), statistics_of(venv)


@cache
def _stock_run(name):
    algorithm, env_fn = _RUNS[name]
    return _train(algorithm, sb3.DummyVecEnv([env_fn] * 4), sb3)


@each_on("name", _RUNS, "dummy", "packed", subproc=["PPO", "SAC"], caller=["PPO", "DQN"], auto=["PPO"], ray=["SAC"])
@pytest.mark.first_stage(backend=["dummy", "auto"])
def test_a_seed_trains_to_sb3s_weights(backend, name):
    algorithm, env_fn = _RUNS[name]
    assert_same(_train(algorithm, backend([env_fn] * 4), vecenv), _stock_run(name))


@pytest.mark.extended
def test_our_layers_and_sb3s_backends_mix():
    algorithm, env_fn = _RUNS["SAC"]
    expected = _train(algorithm, sb3.DummyVecEnv([env_fn] * 2), sb3)
    assert_same(_train(algorithm, sb3.DummyVecEnv([env_fn] * 2), vecenv), expected)
    assert_same(_train(algorithm, vecenv.DummyVecEnv([env_fn] * 2), sb3), expected)


def test_our_layers_equal_sb3s_over_its_subprocess_backend():
    results = []
    for library in (vecenv, sb3):
        venv = library.VecFrameStack(library.VecNormalize(sb3.SubprocVecEnv([envs.cartpole] * 2, QUICKEST)), 2)
        try:
            results.append(play(venv, 40, copy.deepcopy))
        finally:
            venv.close()
    assert_same(*results)


@on("dummy", "packed")
def test_her_trains_to_sb3s_weights(backend):
    def train(venv, library):
        model = SAC(
            "MultiInputPolicy",
            library.VecNormalize(venv, norm_obs=False),
            replay_buffer_class=HerReplayBuffer,
            seed=0,
            **_OFF,
        )
        return weights_of(model.learn(100))

    env_fns = [partial(BitFlippingEnv, 4, continuous=True, max_steps=4)] * 2
    assert_same(train(backend(env_fns), vecenv), train(sb3.DummyVecEnv(env_fns), sb3))


@on("dummy", "subproc", "ray")
def test_callbacks_monitor_and_video_recorder(backend, tmp_path):
    pytest.importorskip("moviepy")

    def layered(venv, library):
        return library.VecNormalize(vecenv.VecMonitor(library.VecFrameStack(venv, 2)))

    env_fn = partial(envs.Counter, render_mode="rgb_array")
    training, evaluation = layered(backend([env_fn] * 2), vecenv), layered(sb3.DummyVecEnv([env_fn]), sb3)
    evaluation.training = False
    scorer = EvalCallback(evaluation, eval_freq=32, n_eval_episodes=1, verbose=0)
    PPO("MlpPolicy", training, **_ON).learn(64, [scorer, CheckpointCallback(32, str(tmp_path), save_vecnormalize=True)])
    assert scorer.last_mean_reward == 15
    assert_same(statistics_of(evaluation), statistics_of(training))
    assert_same(
        statistics_of(pickle.loads((tmp_path / "rl_model_vecnormalize_64_steps.pkl").read_bytes())),
        statistics_of(training),
    )
    recorder = sb3.VecVideoRecorder(training, str(tmp_path), lambda step: step == 0, 3)
    play(recorder, 5)
    assert recorder.frames_per_sec == 10
    assert len(list(tmp_path.glob("*.mp4"))) == 1


@on("dummy", "subproc")
@pytest.mark.extended
def test_make_atari_env(backend):
    pytest.importorskip("ale_py")
    import ale_py  # noqa: F401

    ours = vecenv.VecFrameStack(make_atari_env("PongNoFrameskip-v4", 2, vec_env_cls=backend), 4)
    assert_same(play(ours, 20), play(sb3.VecFrameStack(make_atari_env("PongNoFrameskip-v4", 2), 4), 20, copy.deepcopy))


def test_dummy_vec_env_keeps_what_scripts_and_subclasses_reach_for():
    class OwnStep(vecenv.DummyVecEnv):
        step_wait = sb3.DummyVecEnv.step_wait

    assert_same(play(OwnStep([envs.cartpole] * 2), 30), play(sb3.DummyVecEnv([envs.cartpole] * 2), 30))
    venv = vecenv.DummyVecEnv([lambda: envs.cartpole()])
    venv.reset()
    for twin in (copy.deepcopy(venv), pickle.loads(pickle.dumps(venv))):
        assert_same(play(twin, 30), play(venv, 30))
    venv.envs[0] = envs.gym.wrappers.TransformReward(venv.envs[0], lambda _: 5)
    assert venv.step(np.zeros(1, int))[1] == 5


def test_everything_in_sb3s_module_is_exported():
    assert set(sb3.__all__) <= set(vecenv.__all__)
    for name in sb3.__all__:
        ours, theirs = getattr(vecenv, name), getattr(sb3, name)
        assert ours is theirs or issubclass(ours, theirs)
