"""The environment that the script built is the one that trains, on every backend."""

import importlib
import sys
import textwrap
import threading
import uuid
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import env_util
from stable_baselines3.common.evaluation import evaluate_policy

import vecenv
from tests import envs
from tests.conftest import on, posix_only
from tests.oracle import assert_same, play, run_script

CONFIG = """
import dataclasses, os, threading, uuid
import numpy as np

SCALE, BONUSES, TABLE = 1, [0], {"a": 1, "deep": {"b": 0}}
TOKEN, RNG, LOCK, LATER = uuid.uuid4().hex, np.random.default_rng(), threading.Lock(), None

@dataclasses.dataclass(frozen=True, slots=True)
class Physics:
    gravity: float = 1.0

PHYSICS = Physics()

def shape(reward, offset=0):
    return reward + offset
"""
SIM = """
import gymnasium as gym, numpy as np
from . import config
from .config import TABLE

class Task(gym.Env):
    observation_space, action_space, penalty = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2), 0

    def __init__(self, stage=None):
        self.stage, self.token, self.t = stage, config.TOKEN, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, "f"), {}

    def base(self):
        return 1.0

    def step(self, action):
        from . import late
        self.t += 1
        reward = config.SCALE * self.base() + sum(config.BONUSES) + TABLE["a"] + TABLE["deep"]["b"] - self.penalty
        reward = config.shape(reward) * config.PHYSICS.gravity * late.FACTOR * getattr(self.stage, "level", 1)
        return self.np_random.random(1, "f"), reward, False, self.t % 3 == 0, {}
"""
SETTINGS = [
    "config.SCALE = 5",
    "config.BONUSES.append(2)",
    "config.TABLE['deep']['b'] = 7",
    "config.PHYSICS = config.Physics(3.0)",
    "config.shape = lambda reward: -reward",
    "config.shape.__defaults__ = (11,)",
    "sim.Task.penalty = 0.5",
    "sim.Task.base = lambda self: 13.0",
    "late.FACTOR = 17",
]


def write_project(folder, name="project"):
    (folder / name).mkdir()
    for module, source in {"__init__": "", "config": CONFIG, "sim": SIM, "late": "FACTOR = 1"}.items():
        (folder / name / f"{module}.py").write_text(source)


@pytest.fixture
def project(tmp_path, monkeypatch):
    write_project(tmp_path, name := f"project_{uuid.uuid4().hex}")
    monkeypatch.syspath_prepend(tmp_path)
    yield {module: importlib.import_module(f"{name}.{module}") for module in ("config", "sim", "late")}
    for module in [each for each in sys.modules if each.startswith(name)]:
        del sys.modules[module]


def set_everything(project):
    for setting in SETTINGS:
        exec(setting, {"__name__": "__main__", **project})


@on("subproc", "spawn", "ray")
def test_what_the_script_set_reaches_the_workers_and_what_an_import_makes_does_not(backend, project):
    set_everything(project)
    venv = backend([project["sim"].Task] * 3)
    assert_same(play(venv, 4), play(sb3.common.vec_env.DummyVecEnv([project["sim"].Task] * 3), 4))
    assert venv.get_attr("token")[-1] != project["config"].TOKEN


@posix_only
def test_a_replacement_gets_the_settings_too(project):
    set_everything(project)
    with vecenv.SubprocVecEnv([project["sim"].Task], on_failure="restart") as venv:
        expected = play(venv, 1)[1][1]
        venv.processes[0].kill()
        assert venv.step([0])[3][0]["abnormal"] and venv.step([0])[1] == expected


def test_a_setting_that_cannot_be_sent_is_refused_by_name(project):
    project["config"].LATER = threading.Lock()
    with pytest.raises(TypeError, match=r"config\.LATER was set after.*inside the env_fn"):
        vecenv.SubprocVecEnv([project["sim"].Task] * 2)


def test_a_module_that_is_only_imported_by_a_computed_name_is_refused(project):
    project["late"].FACTOR, name = 2, project["late"].__name__[::-1]
    with pytest.raises(ValueError, match=r"late\.FACTOR has another value in the workers"):
        vecenv.SubprocVecEnv([lambda: importlib.import_module(name[::-1]) and gym.make("CartPole-v1")] * 2)


def test_a_constant_of_gymnasiums_own_task_reaches_the_workers(monkeypatch):
    monkeypatch.setattr(gym.make("Acrobot-v1").unwrapped.__class__, "LINK_MASS_2", 5.0)
    with vecenv.make_vec_env("Acrobot-v1", 2, vec_env_cls=vecenv.SubprocVecEnv) as venv:
        assert_same(play(venv, 4), play(env_util.make_vec_env("Acrobot-v1", 2), 4))


def test_collectors_get_the_settings_and_workers_start_after_them(project, local_ray):
    from vecenv.rollout import DistributedPPO

    set_everything(project)
    task = project["sim"].Task
    with DistributedPPO(
        "MlpPolicy", lambda _: vecenv.make_vec_env(task), n_collectors=1, n_steps=6, batch_size=6
    ) as model:
        model.learn(6)
    with vecenv.SubprocVecEnv([task]) as venv:
        assert model.ep_info_buffer[0]["r"] == pytest.approx(3 * play(venv, 1)[1][1][0])


_SCRIPT = """
    import multiprocessing, types
    import gymnasium as gym, numpy as np, vecenv
    from stable_baselines3.common import env_util, vec_env
    from project import config, late, sim
    from tests.oracle import assert_same, play
    {settings}

    def trace(make, backend, **options):
        stage = types.SimpleNamespace(level=1)
        wrapper = {{"wrapper_class": gym.wrappers.{wrapper}, "wrapper_kwargs": {kwargs}}}
        venv = make(sim.Task, 3, env_kwargs={{"stage": stage}}, vec_env_cls=backend, **wrapper, **options)
        def callback(result):
            stage.level += {raises}
            return result if isinstance(result, np.ndarray) else (result[0], np.float32(result[1]), result[2])
        try:
            return play(venv, 7, callback)
        finally:
            venv.close()

    here = trace(env_util.make_vec_env, vec_env.DummyVecEnv)
    assert_same(trace(vecenv.make_vec_env, None), here)
    assert_same(trace(vecenv.make_vec_env, "auto"), here)
    apart = trace(env_util.make_vec_env, vec_env.SubprocVecEnv, vec_env_kwargs={{"start_method": "fork"}})
    assert_same(trace(vecenv.make_vec_env, vecenv.SubprocVecEnv), apart)
    print("equal")
"""
_WRAPPERS = [("ClipReward", "{'max_reward': 40}"), ("TransformReward", "{'func': lambda reward: reward + stage.level}")]


@posix_only
@settings(max_examples=4)
@given(
    chosen=st.lists(st.sampled_from(SETTINGS), min_size=2, unique=True),
    wrapper=st.sampled_from(_WRAPPERS),
    raises=st.integers(1, 2),
)
@pytest.mark.extended
def test_each_backend_equals_the_one_that_it_replaces_on_a_drawn_project(chosen, wrapper, raises, tmp_path_factory):
    write_project(folder := tmp_path_factory.mktemp("project"))
    parts = {"settings": "; ".join(chosen), "wrapper": wrapper[0], "kwargs": wrapper[1], "raises": raises}
    assert run_script(folder, textwrap.dedent(_SCRIPT).format(**parts)).stdout == "equal\n"


@on("dummy", "packed")
def test_set_attr_reaches_the_physics(backend):
    venv, changed = backend([envs.cartpole] * 2), sb3.common.vec_env.DummyVecEnv([envs.cartpole] * 2)
    venv.set_attr("gravity", 1.0)
    changed.env_method("set_wrapper_attr", "gravity", 1.0)
    assert_same(play(venv, 5), play(changed, 5))
    venv.set_attr("new", 3)
    assert venv.get_attr("new") == [3, 3]


def _giving(space, observation):
    env = envs.Sampled(space)
    env.source = SimpleNamespace(seed=int, sample=partial(np.array, observation))
    return env


@on("dummy", "packed")
@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Box(0, 9, (2,), np.int64), [0.25, 0.75]),
        (spaces.Box(0, 255, (2,), np.uint8), [1, 300]),
        (spaces.Box(0, 255, (2, 2, 1), np.uint8), np.full((2, 2, 1), 0.5)),
        (spaces.Discrete(3), 1.5),
    ],
)
def test_what_an_integer_space_cannot_hold_is_refused(backend, space, observation):
    with pytest.raises(ValueError, match=f"Environment 0 returned .* dtype {space.dtype} cannot hold"):
        backend([partial(_giving, space, observation)]).reset()


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Box(0, 9, (2,), np.int32), [1.0, 7.0]),
        (spaces.Box(0, 255, (2, 2, 1), np.uint8), np.full((2, 2, 1), 80.6)),
    ],
)
def test_whole_numbers_and_images_are_cast_as_in_sb3(space, observation):
    ours, theirs = (
        kind([partial(_giving, space, observation)]) for kind in (vecenv.DummyVecEnv, sb3.common.vec_env.DummyVecEnv)
    )
    assert_same(ours.reset(), theirs.reset())


@pytest.mark.parametrize("kind", [vecenv.A2C, vecenv.DQN])
def test_evaluating_between_two_calls_gets_a_boundary(kind):
    model = kind(
        "MlpPolicy", venv := vecenv.make_vec_env(envs.Counter), **({"learning_starts": 0} if kind is vecenv.DQN else {})
    )
    model.learn(4, lambda *_: model.num_timesteps < 3)
    evaluate_policy(model, venv, 1)
    seen = []
    model.learn(1, lambda *_: seen.append((model._last_obs[0, 0], venv.get_attr("t")[0])), reset_num_timesteps=False)
    assert seen == [(0, 1)]
