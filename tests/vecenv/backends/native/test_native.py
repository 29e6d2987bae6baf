"""Other libraries' batched environments keep SB3's contract, with no step lost or added."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common import env_util, monitor
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.evaluation import evaluate_policy

import vecenv
from tests import envs
from tests.oracle import assert_same, play, weights_of
from vecenv import NativeVecEnv
from vecenv.rollout import AsyncPPO
from vecenv.serialize import load_policy, make_eval_env, save_stable_model
from vecenv.wrappers import EpisodeHook, VecEpisodeHooks

PENDULUM = partial(envs.pendulum, max_episode_steps=11)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "algorithm", "env_fn"),
    [
        pytest.param(SyncVectorEnv, "PPO", PENDULUM, marks=pytest.mark.quick),
        (SyncVectorEnv, "DQN", partial(envs.Sampled, envs.DICT)),
        (AsyncVectorEnv, "PPO", envs.cartpole),
    ],
)
def test_training_gives_dummy_vec_envs_weights(kind, algorithm, env_fn, mode):
    def train(venv):
        options = {"n_steps": 32, "n_epochs": 1} if algorithm == "PPO" else {"buffer_size": 99, "learning_starts": 99}
        policy = "MultiInputPolicy" if algorithm == "DQN" else "MlpPolicy"
        with vecenv.VecNormalize(venv) as layered:
            model = getattr(vecenv, algorithm)(policy, layered, seed=1, **options).learn(128)
        return weights_of(model), [(round(episode["r"], 3), episode["l"]) for episode in model.ep_info_buffer]

    expected = train(sb3.DummyVecEnv([lambda: monitor.Monitor(env_fn())] * 2))
    assert_same(train(kind([env_fn] * 2, autoreset_mode=mode)), expected)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_attributes_and_hooks(mode):
    class Lengths(EpisodeHook):
        def on_episode_end(self, episode):
            seen.append(episode.length)

    seen = []
    venv = VecEpisodeHooks(SyncVectorEnv([partial(envs.Counter, n) for n in (2, 3)], autoreset_mode=mode), [Lengths()])
    first, second = play(venv, 2)[2][3]
    assert (first["terminal_observation"].tolist(), first["episode"]["r"], seen) == ([2, 2, 2], 3, [2])
    assert (second, venv.reset_infos) == ({"TimeLimit.truncated": False}, [{"level": 7}] * 2)
    venv.set_attr("speed", 4, 1)
    assert (venv.get_attr("speed"), venv.env_method("add", 1, b=2), venv.has_attr("nothing")) == ([1, 4], [3, 3], False)


def test_what_would_make_up_a_transition_is_refused():
    with pytest.raises(ValueError, match='CartPoleVectorEnv resets one step late.*vectorization_mode="sync"'):
        vecenv.VecNormalize(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(ValueError, match="RecordEpisodeStatistics expects"):
        NativeVecEnv(gym.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([envs.cartpole])))
    with pytest.raises(TypeError, match="NativeVecEnv"):
        vecenv.DummyVecEnv([lambda: gym.make_vec("CartPole-v1", 2)])
    assert type(vecenv.A2C("MlpPolicy", SyncVectorEnv([envs.cartpole] * 2)).learn(10).env) is NativeVecEnv


def _actions(counts, n_actions):
    """Each depends on how many real steps its environment has taken, however the engine spaces those."""
    return (counts * 7 // 5 + np.arange(len(counts))) % n_actions


def _own_transitions(engine, first, n_steps):
    counts, ended, latest = np.zeros(3, int), np.zeros(3, bool), first
    transitions = [[] for _ in counts]
    while counts.min() < n_steps:
        observations, rewards, terminated, truncated, _ = engine.step(_actions(counts, engine.single_action_space.n))
        for i in np.flatnonzero(~ended):
            transitions[i].append(
                (latest[i].tobytes(), observations[i].tobytes(), rewards[i], terminated[i], truncated[i])
            )
        counts, ended, latest = counts + ~ended, terminated | truncated, observations
    return [each[:n_steps] for each in transitions]


def _our_transitions(venv, n_steps):
    venv.seed(5)
    latest, transitions = venv.reset(), [[], [], []]
    for step in range(n_steps):
        observations, rewards, dones, infos = venv.step(_actions(np.full(3, step), venv.action_space.n))
        for i, info in enumerate(infos):
            last, cut = info.get("terminal_observation", observations[i]), info["TimeLimit.truncated"]
            transitions[i].append((latest[i].tobytes(), last.tobytes(), rewards[i], dones[i] and not cut, cut))
        latest = observations
    assert all(sum(step[3] or step[4] for step in each) >= 2 for each in transitions)
    return transitions


@pytest.mark.parametrize(
    ("task", "options"),
    [("CartPole-v1", {"max_episode_steps": 30}), ("Breakout-v5", {"episodic_life": True, "reward_clip": True})],
)
@pytest.mark.parametrize("batch_size", [3, 2])
@pytest.mark.extended
def test_episodes_equal_envpools_own(task, options, batch_size):
    make = partial(pytest.importorskip("envpool").make_gymnasium, task, num_envs=3, **options)
    own = make(seed=5)
    assert _our_transitions(NativeVecEnv(make(batch_size=batch_size)), 150) == _own_transitions(
        own, own.reset()[0], 150
    )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.extended
def test_episodes_equal_ales_own(mode):
    make = partial(pytest.importorskip("ale_py").AtariVectorEnv, "breakout", 3, episodic_life=True)
    own = make()
    expected = _own_transitions(own, own.reset(seed=5)[0], 150)
    assert _our_transitions(NativeVecEnv(make(autoreset_mode=mode)), 150) == expected


@pytest.mark.extended
def test_ppo_solves_cartpole_on_envpool_and_plays_on_gymnasiums(tmp_path):
    pytest.importorskip("envpool")
    with vecenv.make_vec_env("CartPole-v1", 8, vec_env_cls="envpool", monitor_dir=str(tmp_path)) as venv:
        settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        model = vecenv.PPO(
            "MlpPolicy",
            venv,
            clip_range=lambda left: 0.2 * left,
            learning_rate=lambda left: 1e-3 * left,
            seed=0,
            **settings,
        )
        save_stable_model(tmp_path / "run", model.learn(50_000))
    assert evaluate_policy(model, make_eval_env(tmp_path / "run"))[0] >= 475
    assert evaluate_policy(load_policy("ppo", tmp_path / "run"), vecenv.make_vec_env("CartPole-v1", seed=0))[0] >= 475
    assert "500.0,500," in (tmp_path / "7.monitor.csv").read_text()


def test_first_ready_stepping():
    pytest.importorskip("envpool")
    venv, twin = (vecenv.make_vec_env("CartPole-v1", 3, 0, vec_env_cls="envpool") for _ in range(2))
    venv.reset(), twin.reset()
    for _ in range(30):
        venv.send([1], [2])
        venv.send([1, 0], [1, 0])
        observations, _, dones, _, env_ids = venv.recv(3)
        expected = twin.step(np.array([0, 1, 1]))
        assert_same((observations, dones), (expected[0][env_ids], expected[2][env_ids]))
    whole = NativeVecEnv(SyncVectorEnv([envs.cartpole] * 2))
    assert AsyncPPO("MlpPolicy", whole, n_steps=32).learn(64).num_timesteps == 64
    whole.send([0], [1])
    with pytest.raises(ValueError, match="SyncVectorEnv steps no fewer"):
        whole.recv()


def test_make_atari_env_gives_sb3s_numbers():
    pytest.importorskip("ale_py")
    with vecenv.make_atari_env("BreakoutNoFrameskip-v4", 2, 0, vec_env_cls="auto") as venv:
        assert_same(play(venv, 60), play(env_util.make_atari_env("BreakoutNoFrameskip-v4", 2, 0), 60))


@pytest.mark.parametrize("engine", ["ale", "envpool"])
@pytest.mark.extended
def test_native_games_end_with_each_life_and_log_whole_raw_scores(engine):
    pytest.importorskip("ale_py"), pytest.importorskip("envpool" if engine == "envpool" else "ale_py")
    with vecenv.make_atari_env("SpaceInvadersNoFrameskip-v4", vec_env_cls=engine) as venv:
        stock = vecenv.make_atari_env("SpaceInvadersNoFrameskip-v4")
        assert (venv.observation_space, venv.action_space) == (stock.observation_space, stock.action_space)
        steps = play(venv, 1500)[1:]
    game = steps[: next(t for t, step in enumerate(steps) if "episode" in step[3][0]) + 1]
    rewards, episode = [step[1][0] for step in game], game[-1][3][0]["episode"]
    assert [step[3][0]["terminal_observation"].shape for step in game if step[2][0]] == [(84, 84, 1)] * 3
    assert set(rewards) == {0, 1} and 4 * len(game) - 3 <= episode["l"] <= 4 * len(game) + 30
    assert episode["r"] >= 5 * sum(rewards)
