import csv
from functools import partial

import gymnasium as gym
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.logger import configure

import vecenv
from tests import envs
from tests.conftest import on
from tests.envs import Counter
from tests.oracle import play
from vecenv.rollout import AsyncPPO
from vecenv.wrappers import (
    CountFrames,
    EpisodeHook,
    LogEpisodeMetrics,
    RecordEpisodes,
    StopAtFrameBudget,
    VecEpisodeHooks,
)


def diary(beside):
    class Diary(EpisodeHook):
        beside_env = beside

        def on_episode_start(self, episode):
            assert not episode.scratch
            episode.scratch["seen"] = [int(episode.observation[0])]

        def on_episode_step(self, episode):
            episode.scratch["seen"].append(episode.env.unwrapped.t if beside else int(episode.observation[0]))

        def on_episode_end(self, episode):
            episode.metrics["total"] = sum(episode.scratch["seen"])
            facts = [
                episode.env_index,
                episode.worker_index,
                episode.in_evaluation,
                episode.aborted,
                episode.scratch["seen"],
            ]
            (episode.log_dir / f"{episode.env_index}-{episode.number}-{episode.episode_id}.txt").write_text(repr(facts))

    return Diary()


@on("dummy", "packed", "ray")
@pytest.mark.parametrize("beside", [False, True])
def test_hooks_see_every_episode(backend, beside, tmp_path):
    bare = backend([partial(Counter, length) for length in (2, 9, 3)])
    worker = bare._scheduler.workers.index(bare._scheduler.owners[2])
    with VecEpisodeHooks(bare, [diary(beside)], log_dir=tmp_path, in_evaluation=True) as venv:
        infos = play(venv, 4)[3][3]
    assert [info.get("episode_metrics") for info in infos] == [None, None, {"total": 6}]
    assert [path.read_text() for path in sorted(tmp_path.glob("2-*"))] == [
        repr([2, worker, True, False, [0, 1, 2, 3]]),
        repr([2, worker, True, True, [0, 1]]),
    ]
    assert len({path.stem.split("-")[2] for path in tmp_path.iterdir()}) == 6


@pytest.mark.parametrize(
    ("algorithm", "kind", "beside"),
    [(PPO, sb3.DummyVecEnv, False), (AsyncPPO, vecenv.DummyVecEnv, False), (PPO, vecenv.SubprocVecEnv, True)],
)
def test_metrics_reach_the_logger(algorithm, kind, beside, tmp_path):
    with VecEpisodeHooks(kind([Counter] * 2), [diary(beside)], log_dir=tmp_path) as venv:
        model = algorithm("MlpPolicy", venv, n_steps=32)
        model.set_logger(configure(str(tmp_path), ["csv"]))
        model.learn(64, LogEpisodeMetrics())
    assert float(
        next(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))["episode/total"]
    ) == pytest.approx(15)


@on("fork")
def test_a_hook_beside_the_environment_follows_it_through_a_restart(backend, tmp_path):
    bare = backend([partial(envs.Faulty, "kill", "step", tmp_path)], on_failure="restart")
    assert play(VecEpisodeHooks(bare, [diary(True)], log_dir=tmp_path), 7)[7][3][0]["episode_metrics"] == {"total": 15}


@on("subproc")
@pytest.mark.parametrize("format", ["gif", "mp4"])
def test_chosen_episodes_are_recorded_under_names_that_never_collide(backend, format, tmp_path):
    for _ in range(2):
        with VecEpisodeHooks(
            backend([partial(Counter, render_mode="rgb_array")] * 2),
            [RecordEpisodes(2, format=format)],
            log_dir=tmp_path,
        ) as venv:
            play(venv, 10)
    videos = sorted((tmp_path / "videos").iterdir())
    assert [path.name.rpartition("-")[0] for path in videos] == ["train-env0-episode0"] * 2 + [
        "train-env1-episode0"
    ] * 2
    _, *frames = pytest.importorskip("imageio_ffmpeg").read_frames(str(videos[0]))
    assert [frame[0] for frame in frames] == pytest.approx([0, 40, 80, 120, 160, 200], abs=4)


def test_frames_are_counted_beneath_the_skip_and_stop_training():
    venv = vecenv.make_vec_env(partial(Counter, 10), 2, wrapper_class=MaxAndSkipEnv, train_wrappers=[CountFrames])
    assert [result[3][0]["frames"] for result in play(venv, 4)[1:]] == [4, 4, 2, 4]
    model = PPO("MlpPolicy", venv).learn(1000, budget := StopAtFrameBudget(100))
    assert (model.num_timesteps, budget.frames) == (30, 100)
    with pytest.raises(ValueError, match="CountFrames"):
        PPO("MlpPolicy", vecenv.make_vec_env(Counter)).learn(1, StopAtFrameBudget(1))


def test_ales_own_skip_is_counted():
    import ale_py  # noqa: F401

    env = CountFrames(gym.make("ALE/Pong-v5", max_num_frames_per_episode=10))
    env.reset()
    assert [env.step(0)[4]["frames"] for _ in range(3)] == [4, 4, 2]
