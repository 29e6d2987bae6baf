"""A curriculum that lies in multiprocessing's shared values, or with a manager, goes on exactly."""

import ctypes
import multiprocessing
import os
import signal
from functools import partial

import gymnasium as gym
import pytest
from stable_baselines3.common.callbacks import BaseCallback

import vecenv
from tests import envs
from tests.conftest import QUICKEST, linux_only
from tests.oracle import assert_same, weights_of
from tests.serialize.resuming.scripts import KillAt, Killed, stop_and_go
from vecenv.serialize import resumable_learn

pytestmark = [linux_only, pytest.mark.filterwarnings("error::UserWarning")]
CONTEXT = multiprocessing.get_context(QUICKEST)


class Level(ctypes.Structure):
    _fields_ = [("value", ctypes.c_int), ("rates", ctypes.c_double * 2)]


@pytest.fixture
def manager():
    with CONTEXT.Manager() as started:
        yield started


def boxes_of(manager):
    """Those that have a `value`, those that have an item 0, and a dict whose keys come and go."""
    with_value = [
        CONTEXT.Value("i"),
        CONTEXT.RawValue("d"),
        CONTEXT.Value(Level),
        manager.Value("i", 0),
        manager.Namespace(value=0),
    ]
    with_items = [
        CONTEXT.Array("i", 2),
        manager.list([0]),
        manager.Array("i", [0]),
        manager.dict({0: 0, "key": "secret"}),
    ]
    return with_value, with_items, manager.dict(first=1)


class Paid(gym.RewardWrapper):
    def __init__(self, env, boxes):
        super().__init__(env)
        self.boxes = boxes

    def reward(self, reward):
        with_value, with_items, keyed = self.boxes
        return sum(box.value for box in with_value) + sum(box[0] for box in with_items) + sum(map(len, keyed.keys()))


class Raising(BaseCallback):
    def __init__(self, boxes):
        super().__init__()
        self.boxes = boxes

    def _on_step(self):
        if self.n_calls in (3, 7):
            with_value, with_items, keyed = self.boxes
            for box in with_value:
                box.value += 1
            for box in with_items:
                box[0] += 1
            keyed.clear()
            keyed["x" * self.n_calls] = 1
        return True


@pytest.mark.parametrize("backend_class", [vecenv.DummyVecEnv, partial(vecenv.SubprocVecEnv, start_method="fork")])
@pytest.mark.first_stage(backend_class=[vecenv.DummyVecEnv])
def test_what_a_callback_shares_with_the_environments(backend_class, manager, tmp_path):
    made = []

    def make():
        made.append(boxes_of(manager))
        return vecenv.A2C("MlpPolicy", backend_class([lambda: Paid(envs.cartpole(), made[-1])] * 2), seed=0)

    unbroken = make().learn(60, Raising(made[-1]))
    unbroken.env.close()
    resumed = stop_and_go(make, 60, tmp_path, [35], lambda _: [Raising(made[-1])], save_freq=10)
    assert_same(weights_of(resumed), weights_of(unbroken))
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


class Counting(BaseCallback):
    def __init__(self, make, late):
        super().__init__()
        self.make, self.counts = make, None if late else make()

    def _on_training_start(self):
        self.counts = self.make() if self.counts is None else self.counts

    def _on_step(self):
        self.counts[0] += 1
        return True


def _a2c():
    return vecenv.A2C("MlpPolicy", "CartPole-v1")


@pytest.mark.extended
def test_a_value_that_is_made_when_training_starts(manager, tmp_path):
    callbacks = []

    def counting(_):
        callbacks[:] = [
            Counting(make, True) for make in (partial(CONTEXT.Array, "i", 1), partial(manager.dict, {0: 0}))
        ]
        return callbacks

    stop_and_go(_a2c, 30, tmp_path, [22], counting, save_freq=10)
    assert [each.counts[0] for each in callbacks] == [30, 30]


class Ending(BaseCallback):
    """Ends the manager after the last step of a rollout, as a signal to all of a job's processes may."""

    def __init__(self, manager, terminated):
        super().__init__()
        self.manager, self.terminated = manager, terminated

    def _on_step(self):
        if self.num_timesteps == 15:
            self.manager.shutdown()
            if self.terminated:
                os.kill(os.getpid(), signal.SIGTERM)
        return True


@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.first_stage(terminated=[False])
def test_values_whose_manager_has_ended_are_not_taken_for_saved(terminated, manager, tmp_path):
    with CONTEXT.Manager() as doomed:
        callbacks = [KillAt(16), Counting(partial(doomed.list, [0]), False), Ending(doomed, terminated)]
        with pytest.raises(SystemExit if terminated else Killed), pytest.warns(UserWarning, match="Counting.counts"):
            resumable_learn(_a2c(), 30, tmp_path, save_freq=5, callback=callbacks)
    counting = Counting(partial(manager.list, [0]), False)
    if terminated:  # the save before stands
        resumable_learn(_a2c(), 30, tmp_path, callback=counting)
        assert counting.counts[0] == 30
    else:
        with pytest.raises(ValueError, match="state of Counting.counts was not saved"):
            resumable_learn(_a2c(), 30, tmp_path, callback=counting)
