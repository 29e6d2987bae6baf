"""The engines give what their arguments say, and agree with SB3's wrappers where the manual says that they do."""

import random
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common import env_util
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import vecenv
from tests import envs
from tests.oracle import assert_same, play
from tests.vecenv.backends.native.tasks import outcome, tasks
from vecenv._cli import main
from vecenv.serialize import load_policy, make_eval_env, save_stable_model

pytest.importorskip("ale_py"), pytest.importorskip("envpool")
both = pytest.mark.parametrize("engine", ["ale", "envpool"])
PONG = "PongNoFrameskip-v4"


@pytest.mark.extended
def test_a_seeded_sample_of_the_tasks_runs_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom and MuJoCo leave files
    every, generator = tasks(), random.Random(0)
    games = [*generator.sample([task for task in every if task[1]], 8), ("envpool", True, "ALE/TicTacToe3D-v5")]
    results = [outcome(*task) for task in games + generator.sample([task for task in every if not task[1]], 16)]
    assert results.count("refused") < 8 and results[8] != "refused"


@pytest.mark.extended
def test_vizdooms_folder_is_there_before_its_games_race_to_make_it(tmp_path, monkeypatch):
    import envpool

    def make(*args, real=envpool.make_gymnasium, **kwargs):
        assert (tmp_path / "_vizdoom").is_dir()
        return real(*args, **kwargs)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(envpool, "make_gymnasium", make)
    assert outcome("envpool", False, "D1Basic-v1") == "ran"


@both
@pytest.mark.parametrize("clip_reward", [True, False])
@pytest.mark.first_stage(clip_reward=[True], engine=["ale"])
def test_a_game_agrees_with_sb3s_wrappers(engine, clip_reward):
    """With as many no-ops on both sides, in a game without FIRE."""
    wrapper = {"noop_max": int(engine == "envpool"), "terminal_on_life_loss": False, "clip_reward": clip_reward}
    build = partial(vecenv.make_atari_env, "MsPacmanNoFrameskip-v4", 1, 0, wrapper_kwargs=wrapper)
    ours, theirs = (play(build(vec_env_cls=each), 700)[1:] for each in (engine, None))
    end = next(t for t, step in enumerate(theirs) if step[2][0]) + 1
    assert_same(*([step[1:3] for step in steps[:end]] for steps in (ours, theirs)))
    game, expected = (steps[end - 1][3][0]["episode"] for steps in (ours, theirs))
    assert game["r"] == expected["r"] > 0 and abs(game["l"] - expected["l"]) <= 4 * (engine == "envpool")
    assert max(np.abs(a[0].astype(int) - b[0]).mean() for a, b in zip(ours[: end - 1], theirs)) < 0.5


@both
@pytest.mark.extended
def test_the_first_life_ends_where_sb3s_does(engine):
    build = partial(
        vecenv.make_atari_env, "MsPacmanNoFrameskip-v4", 1, 0, wrapper_kwargs={"noop_max": int(engine == "envpool")}
    )
    ends = [
        next(t for t, step in enumerate(play(build(vec_env_cls=each), 400)[1:]) if step[2][0])
        for each in (engine, None)
    ]
    assert ends[0] == ends[1]


@both
@pytest.mark.parametrize(
    ("env_id", "limit"), [(PONG, {"max_num_frames_per_episode": 400}), ("ALE/Pong-v5", {"max_episode_steps": 100})]
)
@pytest.mark.extended
def test_limits_and_lengths_are_in_monitors_units(engine, env_id, limit):
    def length(build):
        venv = build(env_id, 1, 0, env_kwargs=limit, wrapper_kwargs={"noop_max": 1})
        return next(step[3][0]["episode"]["l"] for step in play(venv, 110)[1:] if step[2][0])

    assert length(partial(vecenv.make_atari_env, vec_env_cls=engine)) == pytest.approx(
        length(env_util.make_atari_env), abs=2
    )


@pytest.mark.parametrize(
    ("engine", "env_id", "words"),
    [
        ("envpool", "AirRaidNoFrameskip-v4", "top 210 of the screen's 250 rows"),
        ("envpool", "ALE/Pong-v5", "pools two that are 4 apart"),
        ("ale", "ALE/Pong-v5", "pools two that are 4 apart"),
        ("ale", "BreakoutNoFrameskip-v4", "FIRE is not pressed"),
        ("ale", PONG, None),
        ("envpool", PONG, None),
    ],
)
def test_one_warning_says_what_differs(engine, env_id, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vecenv.make_atari_env(env_id, vec_env_cls=engine).close()
    assert [words in str(each.message) for each in caught if "SB3" in str(each.message)] == [True] * bool(words)


@pytest.mark.parametrize(
    ("engine", "arguments", "name"),
    [
        ("ale", {"vec_env_kwargs": {"repeat_action_probability": 0.25}}, "repeat_action_probability"),
        ("envpool", {"vec_env_kwargs": {"repeat_action_probability": 0.25}}, "repeat_action_probability"),
        ("envpool", {"vec_env_kwargs": {"stack_num": 4}}, "stack_num.*VecFrameStack"),
        ("ale", {"vec_env_kwargs": {"batch_size": 1}}, "batch_size"),
        ("ale", {"env_kwargs": {"mode": 0}}, "mode"),
        ("envpool", {"env_kwargs": {"continuous": True}}, "continuous"),
        ("ale", {"seed": 1, "vec_env_kwargs": {"seed": 2}}, "seed"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(engine, arguments, name):
    with pytest.raises(ValueError, match=name):
        vecenv.make_atari_env(PONG, 2, vec_env_cls=engine, **arguments)


def test_envpools_own_arguments_are_honoured():
    game = vecenv.make_atari_env(PONG, env_kwargs={"mode": 1, "render_mode": "rgb_array"}, vec_env_cls="envpool")
    game.reset()
    assert game.envs.config["mode"] == 1 and game.render().shape == (210, 160, 3)
    first = [
        vecenv.make_vec_env("CartPole-v1", env_kwargs={"seed": seed}, vec_env_cls="envpool").reset()
        for seed in (3, 3, 4)
    ]
    assert first[0].tolist() == first[1].tolist() != first[2].tolist()
    with pytest.raises(ValueError, match=r'env_kwargs\["gravity"\]'):
        vecenv.make_vec_env("CartPole-v1", env_kwargs={"gravity": 1}, vec_env_cls="envpool")
    with pytest.warns(UserWarning, match="Blackjack-v1 differs from Gymnasium's: its observation_space"):
        vecenv.make_vec_env("Blackjack-v1", vec_env_cls="envpool")


@pytest.mark.parametrize(
    "make",
    [
        partial(
            vecenv.make_vec_env,
            "HalfCheetah-v5",
            env_kwargs={"post_constraint": False, "max_episode_steps": 9},
            vec_env_cls="envpool",
        ),
        partial(vecenv.make_vec_env, "Blackjack-v1", vec_env_cls="envpool"),
        *(
            pytest.param(
                partial(
                    vecenv.make_atari_env,
                    PONG,
                    env_kwargs={"max_episode_steps": 99},
                    wrapper_kwargs={"screen_size": 40},
                    vec_env_cls=engine,
                ),
                marks=pytest.mark.extended,
            )
            for engine in ("ale", "envpool")
        ),
    ],
)
def test_the_checkpoint_rebuilds_an_evaluation_environment(make, tmp_path, capsys):
    save_stable_model(tmp_path, model := vecenv.A2C("MlpPolicy", vecenv.VecFrameStack(make(2), 2)))
    assert len(evaluate_policy(model, make_eval_env(tmp_path), 2, return_episode_rewards=True)[0]) == 2
    assert load_policy("a2c", tmp_path, make_eval_env(tmp_path).unwrapped)
    main(["evaluate", str(tmp_path), "--episodes", "2"])
    assert "Mean return" in capsys.readouterr().out


def _episodes(venv, n_steps):
    return [
        (round(float(info["episode"]["r"]), 3), info["episode"]["l"])
        for step in play(venv, n_steps)[1:]
        for info in step[3]
        if "episode" in info
    ]


def test_a_vector_of_wrapped_games_logs_whole_games():
    env_fns = [lambda: AtariWrapper(Monitor(gym.make("BreakoutNoFrameskip-v4")))]
    assert (
        _episodes(vecenv.NativeVecEnv(SyncVectorEnv(env_fns)), 400) == _episodes(vecenv.DummyVecEnv(env_fns), 400) != []
    )


def test_gymnasiums_statistics_survive_a_partial_reset():
    vector = gym.wrappers.vector.RecordEpisodeStatistics(
        SyncVectorEnv([envs.cartpole] * 3, autoreset_mode=AutoresetMode.DISABLED)
    )
    assert _episodes(vecenv.NativeVecEnv(vector), 99) == _episodes(vecenv.make_vec_env("CartPole-v1", 3), 99)
