"""Callbacks and environments come back with all their state, or the next start is refused with its name."""

import collections
import csv
import ctypes
import dataclasses
import itertools
import queue
import random
import socket
import threading
import warnings
from contextlib import ExitStack, closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

import vecenv
from tests import envs
from tests.conftest import linux_only, on
from tests.oracle import assert_same, run_script, weights_of
from tests.serialize.resuming import projects
from tests.serialize.resuming.scripts import KillAt, Killed, stop_and_go
from vecenv.serialize import load_policy, resumable_learn

EYE = np.eye(3)


def a2c(env_fn, backend=vecenv.DummyVecEnv, n_envs=2, **options):
    return vecenv.A2C("MlpPolicy", backend([env_fn] * n_envs, **options), seed=0, policy_kwargs={"net_arch": [4]})


def assert_exact(make, folder, callbacks=lambda model: [], total=120, stops=(50, 95), **options):
    with closing((unbroken := make()).env):
        unbroken.learn(total, callbacks(unbroken))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "resumable_learn cannot|The environments")
        assert_same(weights_of(stop_and_go(make, total, folder, stops, callbacks, **options)), weights_of(unbroken))


@linux_only
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("backend_name", ["DummyVecEnv", "SubprocVecEnv"])
@pytest.mark.parametrize("name", projects.PROJECTS)
@pytest.mark.extended
def test_a_project_that_is_killed_three_times(name, backend_name, fused, tmp_path):
    def rows(folder):
        lines = [(folder / "logs" / f"{index}.monitor.csv").read_text().splitlines()[1:] for index in range(2)]
        times = [[float(row["t"]) for row in csv.DictReader(each)] for each in lines]
        assert all(each == sorted(each) for each in times)
        return [[(row["r"], row["l"]) for row in csv.DictReader(each)] for each in lines]

    def run(step):
        code = "from tests.serialize.resuming.projects import main; main()"
        return run_script(tmp_path, code, name, backend_name, fused, tmp_path / "broken", step, check=False)

    with closing((unbroken := projects.build(name, backend_name, fused, tmp_path / "whole")).env):
        unbroken.learn(192, projects.PROJECTS[name][1]())
    kills = sorted(random.Random(f"{name}{backend_name}{fused}").sample(range(36, 190), 3))
    results = [*map(run, kills), run(999)]
    assert int(results[-1].stdout.split()[0]) == (kills[-1] - 1) // 32 * 32 + 2
    assert [each.returncode for each in results] == [-9, -9, -9, 0], results[-1].stderr
    assert not any("UserWarning" in each.stderr for each in results)
    assert_same(weights_of(load_policy("ppo", tmp_path / "broken/run")), weights_of(unbroken))
    assert rows(tmp_path / "broken") == rows(tmp_path / "whole") != [[], []]


@dataclasses.dataclass
class Tally:
    count: int = 0


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def _counting_closure():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def _counted(value):
    value.count += 1
    return value.count


def _locked_tally():
    (tally := Tally()).lock = threading.Lock()
    return tally


def _learning():
    weight = torch.nn.Parameter(torch.ones(()))
    return weight, torch.optim.Adam([weight], 0.1)


def _learn(pair):
    pair[0].square().backward()
    pair[1].step()
    return pair[0].item()


def _aliased():
    return {"a": (shared := []), "b": shared}


@dataclasses.dataclass(slots=True)
class SlottedTally:
    count: int = 0


UNSET = object()


def _viewing():
    return (whole := np.zeros((4, 3))), whole[2:, 1]


def _rotated(mapping):
    mapping.move_to_end(first := next(iter(mapping)))
    return first


#: How each kind of state is made, and how it moves on and gives a number.
KINDS = {
    "list": (list, lambda v: v.append(0) or len(v)),
    "set": (set, lambda v: v.add(f"s{len(v)}") or len(v)),
    "deque": (partial(collections.deque, [0], 3), lambda v: v.append(v[-1] + 1) or sum(v)),
    "defaultdict": (lambda: collections.defaultdict(lambda: 3), lambda v: v[len(v)] * len(v)),
    "array": (partial(np.zeros, 2000), lambda v: np.add(v, 1, v)[0]),
    "dataclass": (Tally, _counted),
    "slots": (Slotted, _counted),
    "closure": (_counting_closure, lambda v: v()),
    "iterator": (lambda: iter(range(10**6)), next),
    "numpy generator": (partial(np.random.default_rng, 0), lambda v: v.random()),
    "python generator": (partial(random.Random, 0), lambda v: v.random()),
    "torch generator": (lambda: torch.Generator().manual_seed(0), lambda v: torch.rand((), generator=v).item()),
    "modules": (list, lambda v: v.append(torch.nn.Linear(1, 1)) or v[len(v) // 2].bias.item()),
    "optimizer": (_learning, _learn),
    "alias": (_aliased, lambda v: v["a"].append(0) or len(v["b"])),
    "global generator": (tuple, lambda _: np.random.rand() + random.random()),
    "generator function": (lambda: (n for n in itertools.count()), next),
    "beside a lock": (_locked_tally, _counted),
    "slotted dataclass": (SlottedTally, _counted),
    "cycle": (partial(itertools.cycle, range(7)), next),
    "bound method of the global generator": (lambda: random.random, lambda v: v()),
    "frozen distribution": (lambda: pytest.importorskip("scipy.stats").norm(1), lambda v: v.rvs()),
    "spawning generator": (partial(np.random.default_rng, 0), lambda v: v.spawn(1)[0].random()),
    "sentinel": (lambda: [UNSET, 0], lambda v: v.append(UNSET) or sum(each is UNSET for each in v)),
    "views": (_viewing, lambda v: np.add(v[0], 1, v[0]) is None or v[1][0]),
    "order of keys": (lambda: collections.OrderedDict.fromkeys(range(5)), _rotated),
    "queue": (queue.Queue, lambda v: v.put(1) or v.qsize()),
}
UNSAVEABLE = {"generator function"}


def _advance(holder):
    for kind in holder.late:
        vars(holder).setdefault(kind, KINDS[kind][0]())
    return sum(np.sin(KINDS[kind][1](vars(holder)[kind])) for kind in (*holder.early, *holder.late))


def _furnish(holder, kinds):
    holder.early, holder.late = kinds[::2], kinds[1::2]
    vars(holder).update({kind: KINDS[kind][0]() for kind in holder.early})


class StatefulCallback(BaseCallback):
    def __init__(self, kinds):
        super().__init__()
        _furnish(self, kinds)

    def _on_step(self):
        self.locals["rewards"] += _advance(self)
        return True


class StatefulWrapper(gym.RewardWrapper):
    def __init__(self, kinds):
        super().__init__(envs.DataWalk(EYE))
        _furnish(self, kinds)

    def reward(self, reward):
        return reward + _advance(self)


some_kinds = st.lists(st.sampled_from(list(KINDS)), max_size=4, unique=True)


@settings(max_examples=8)
@given(of_callback=some_kinds, of_env=some_kinds, stop=st.integers(32, 45))
@pytest.mark.extended
def test_each_run_is_exact_or_refused(of_callback, of_env, stop, tmp_path_factory):
    make = partial(a2c, partial(StatefulWrapper, of_env), n_envs=1)
    arguments = make, tmp_path_factory.mktemp("run"), lambda model: [StatefulCallback(of_callback)]
    if UNSAVEABLE.intersection(of_callback + of_env):
        with (
            pytest.warns(UserWarning, match="generator function"),
            pytest.raises(ValueError, match="generator function"),
        ):
            stop_and_go(make, 60, arguments[1], [stop + 10], arguments[2])
    else:
        assert_exact(*arguments, total=60, stops=[stop])


@on("dummy", "packed", "ray")
@pytest.mark.first_stage(backend=["dummy"])
def test_every_kind_that_can_be_saved_is_exact(backend, tmp_path, request):
    kinds = [kind for kind in KINDS if kind not in UNSAVEABLE]
    make = partial(a2c, partial(StatefulWrapper, kinds), backend)
    stops = [50] if "ray" in request.node.name else [50, 95]  # actors start slowly
    assert_exact(make, tmp_path, lambda _: [StatefulCallback(kinds[1:])], stops=stops)


@pytest.mark.filterwarnings("error::UserWarning")
def test_handles_need_no_word_and_their_neighbours_are_kept(tmp_path):
    class Logging(BaseCallback):
        def __init__(self, link):
            super().__init__()
            self.link, self.rows = link, np.memmap(tmp_path / "rows", mode="r+", shape=30)

        def _on_training_start(self):
            self.log = _locked_tally()
            self.log.file = stack.enter_context((tmp_path / "log").open("a"))

        def _on_step(self):
            self.rows[self.log.count] = _counted(self.log) and 1
            return self.log.file.write("x")

    (tmp_path / "rows").write_bytes(bytes(31))
    with ExitStack() as stack:
        links, made = [stack.enter_context(socket.socket()) for _ in range(2)], []
        stop_and_go(
            partial(a2c, envs.cartpole),
            50,
            tmp_path / "run",
            [45],
            lambda _: made.append(Logging(links[len(made)])) or made[-1:],
        )
    assert made[1].link is links[1] and made[1].log.count == (tmp_path / "rows").read_bytes().count(1) == 25


def test_lost_state_is_named_at_the_save_and_refuses_the_next_start_until_it_is_ignored(tmp_path):
    def run(stop, **options):
        callbacks = [StatefulCallback(["generator function"]), KillAt(stop)]
        return resumable_learn(a2c(envs.cartpole), 60, tmp_path, save_freq=10, callback=callbacks, **options)

    with pytest.warns(UserWarning, match="cannot save StatefulCallback.generator") as caught, pytest.raises(Killed):
        run(45)
    assert sum("cannot save" in str(each.message) for each in caught) == 1
    with pytest.raises(ValueError, match=r"ignore=\['StatefulCallback.generator function'\]"):
        run(99)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert run(99, ignore=["StatefulCallback.generator function"]).num_timesteps == 60


class Harder(gym.Wrapper):
    """Each episode has more gravity, and `harden` adds some in mid-episode."""

    def __init__(self, env_id):
        super().__init__(gym.make(env_id, max_episode_steps=17))
        self.levels = iter(range(99))

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.harden(next(self.levels) % 3)
        return result

    def harden(self, by):
        if hasattr(base := self.unwrapped, "model"):
            base.model.opt.gravity[2] -= by
            base.model.opt.density += by
        else:
            base.world.gravity = 0, base.world.gravity[1] - by


class HarderByTally(Harder):
    def __init__(self, env_id):
        super().__init__(env_id)
        self.tally = Tally()
        del self.levels

    def reset(self, **kwargs):
        result = self.env.reset(**kwargs)
        self.harden(_counted(self.tally) % 3)
        return result


def _hardening(variables, _):
    if variables["self"].num_timesteps % 14 == 0:
        variables["env"].env_method("harden", 1)
    return True


@on("dummy", "fork")
@pytest.mark.parametrize("env_id", ["Hopper-v5", "LunarLander-v3"])
@pytest.mark.parametrize("wrapper", [Harder, HarderByTally])
@pytest.mark.extended
def test_a_curriculum_around_mujoco_and_box2d(backend, env_id, wrapper, tmp_path):
    assert_exact(partial(a2c, partial(wrapper, env_id), backend), tmp_path, lambda _: [ConvertCallback(_hardening)])


@pytest.mark.extended
def test_atari_under_gymnasiums_frame_stack(tmp_path):
    assert_exact(
        partial(a2c, lambda: gym.wrappers.FrameStackObservation(envs.pong(), 2), n_envs=1),
        tmp_path,
        stops=[50],
        total=60,
    )


class Drawing(envs.DataWalk):
    def observe(self):
        return np.float32([np.random.rand(), random.random(), 0])

    def action_masks(self):
        return [True, np.random.rand() < 0.8]


@on("dummy", "fork", "caller")
@pytest.mark.extended
def test_global_generators_of_each_process(backend, tmp_path):
    def make():
        return sb3_contrib.MaskablePPO(
            "MlpPolicy", backend([partial(Drawing, EYE)] * 2), seed=0, n_steps=5, batch_size=10, n_epochs=1
        )

    assert_exact(make, tmp_path)


class Opponents(BaseCallback):
    """The pool is made after the start, and the environments hold that very list, and the model itself."""

    def _on_training_start(self):
        self.pool = []
        self.training_env.set_attr("pool", self.pool)
        self.training_env.set_attr("model", self.model)
        self.model.policy.value_net.bias.data.fill_(3)

    def _on_step(self):
        self.pool.append(self.n_calls)
        return True


class Pooled(envs.DataWalk):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + len(self.pool) % 5 + self.model.policy.value_net.bias.item(), *rest


def test_what_a_callback_shares_with_environments_stays_shared(tmp_path):
    assert_exact(partial(a2c, partial(Pooled, EYE)), tmp_path, lambda _: [Opponents()])


@pytest.mark.extended
def test_the_scripts_globals_and_classes(tmp_path):
    code = """
        import gymnasium as gym, vecenv
        from vecenv.serialize import resumable_learn
        history, calls = [], 0
        class Entry:
            made = 0
        def note(variables, _):
            global calls
            calls, Entry.made = calls + 1, Entry.made + 1
            history.append(Entry())
            assert calls != int(sys.argv[1])
            return True
        resumable_learn(vecenv.A2C("MlpPolicy", "CartPole-v1"), 50, "run", save_freq=10, callback=note)
        print(calls, Entry.made, sum(type(each) is Entry for each in history))
    """
    assert run_script(tmp_path, code, 35, check=False).returncode == 1
    assert run_script(tmp_path, code, 0).stdout == run_script(tmp_path, code, 0).stdout == "50 50 50\n"


_OUTSIDE = ctypes.pointer(ctypes.c_int())


class Outside(envs.DataWalk):
    """Its state is in native memory that no attribute shows, and outlives an episode."""

    def __init__(self):
        super().__init__(EYE)
        _OUTSIDE[0] = 0

    def observe(self):
        _OUTSIDE[0] += 1
        return np.float32(EYE[0] * np.sin(_OUTSIDE[0]))


class OutsideWithItsPair(Outside):
    def clone_state(self):
        return _OUTSIDE[0]

    def restore_state(self, state):
        _OUTSIDE[0] = state


@pytest.mark.extended
def test_hidden_state_is_noticed_or_asked_for(tmp_path):
    assert_exact(partial(a2c, OutsideWithItsPair, n_envs=1), tmp_path / "asked")
    with pytest.warns(UserWarning, match="could not be brought back"):
        stop_and_go(partial(a2c, Outside, n_envs=1), 60, tmp_path / "noticed", [50])


def test_a_setting_is_the_scripts_and_a_state_is_the_runs(tmp_path):
    def run(level, label, stop):
        (callback := projects.Curriculum(level)).label = label
        with pytest.raises(Killed):
            resumable_learn(a2c(envs.pendulum), 999, tmp_path, save_freq=50, callback=[callback, KillAt(stop)])
        return callback.level, callback.label

    assert [run(0, "old", 52), run(0, "new", 52)] == [(2, "old"), (2, "new")]
    assert run(7, "new", 52) == (7, "new")


class Levelled(envs.Faulty):
    def raise_level(self, by):
        self.speed += by
        return self.speed


@on("dummy", "fork")
def test_a_restarted_environment_gets_its_curriculum_back(backend, tmp_path):
    venv = backend([partial(Levelled, "raise", "step", tmp_path)], on_failure="restart")
    venv.reset()
    assert [venv.env_method("raise_level", by) for by in (2, 3)] == [[3], [6]]
    for _ in range(3):
        venv.step(np.zeros(1, int))
    assert (venv.restart_counts, venv.get_attr("speed")) == ([1], [6])


@on("dummy", "fork")
@pytest.mark.extended
def test_the_books_of_restarts_are_resumed_too(backend, tmp_path):
    make = partial(a2c, partial(gym.make, "Pendulum-v1", max_episode_steps=9), backend, restart_interval=1e-9)
    assert_exact(make, tmp_path, lambda _: [projects.Curriculum()])


@pytest.mark.extended
def test_gymnasiums_own_vector_of_environments(tmp_path):
    assert_exact(
        partial(a2c, partial(envs.DataWalk, EYE), lambda fns: vecenv.NativeVecEnv(gym.vector.SyncVectorEnv(fns))),
        tmp_path,
    )
