import copy
import sys
import time
from functools import partial

import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.running_mean_std import RunningMeanStd

import vecenv
from tests import envs
from vecenv.rollout import DistributedCollector

pytestmark = pytest.mark.usefixtures("local_ray")


def _layers(_):
    return vecenv.VecNormalize(vecenv.DummyVecEnv([partial(envs.Sampled, envs.VECTOR)] * 2))


def test_weights_go_out_and_fragments_come_back_within_bounds():
    model = A2C("MlpPolicy", _layers(0))
    with DistributedCollector(
        _layers, model, 2, fragment_length=4, deterministic=True, max_staleness=0, seed=0
    ) as collector:
        fragments = []
        while {fragment.env_id for fragment in fragments} != {0, 1, 2, 3}:
            fragments += collector.collect(8)
        owners = {(int(episode), fragment.env_id) for fragment in fragments for episode in fragment.episode_ids}
        assert len(owners) == len(dict(owners))
        steps = collector.summary.steps
        time.sleep(0.5)
        weights = copy.deepcopy(model.policy.state_dict())
        weights["action_net.bias"][1] = 1e3
        collector.load_weights(weights)
        fragments = list(collector.collect(40))
    assert {(fragment.policy_version, *fragment.actions) for fragment in fragments} == {(1, 1, 1, 1, 1)}
    assert 2 <= collector.summary.dropped_stale <= 4  # one answer from each actor at most, however long the pause
    assert collector.summary.steps <= steps + 40 + 16
    assert collector.summary.episodes > 0


def test_merged_statistics_count_every_sample_once_through_a_restart(local_ray):
    def venv_fn(_):
        def with_raw_reward(env, result):  # the reward then gives the raw observation, and the time
            value = np.float32(env.t + env.np_random.random() / 2)
            return [np.full(3, value), value, *result[2:]]

        return vecenv.VecNormalize(
            vecenv.DummyVecEnv([partial(envs.Counter, 10**6, with_raw_reward)]), norm_reward=False, gamma=0
        )

    merged = venv_fn(0)
    with DistributedCollector(
        venv_fn, lambda observations: [0], 2, fragment_length=5, vec_normalize=merged
    ) as collector:
        fragments = list(collector.collect(50))
        collector.load_weights(lambda observations: [1])
        local_ray.kill(collector._actors[fragments[0].env_id].actor)
        while sum(fragment.episode_starts[0] for fragment in fragments) < 3:
            fragments += collector.collect(5)
        fragments += collector._queue
    assert sum(collector.restart_counts) == 1
    rewards = np.concatenate([fragment.rewards for fragment in fragments]).astype(float)
    for statistics, samples in ((merged.obs_rms, np.append(rewards, [0, 0, 0])), (merged.ret_rms, rewards)):
        one_pass = RunningMeanStd()
        one_pass.update(samples)
        for name in ("mean", "var", "count"):
            assert np.allclose(getattr(statistics, name), getattr(one_pass, name), rtol=1e-9, atol=0)


def test_a_collector_that_can_still_answer_from_a_lost_node_is_replaced(tmp_path):
    def venv_fn(index):
        def broken(_):
            raise OSError("Broken pipe")

        if not (tmp_path / "lost").exists():
            (tmp_path / "lost").touch()
            sys.modules["ray"].get = broken
        return _layers(index)

    with DistributedCollector(venv_fn, A2C("MlpPolicy", _layers(0)), 1, fragment_length=4) as collector:
        assert sum(map(len, collector.collect(8))) >= 8
    assert collector.restart_counts == [1]


def test_mistakes_are_reported():
    with (
        DistributedCollector(_layers, lambda observations: [0, 0], 1) as collector,
        pytest.raises(ValueError, match="normalize alike.*collector 0"),
    ):
        next(collector.collect())
    with pytest.raises(ValueError, match="short of GPU"):
        DistributedCollector(_layers, print, 1, num_gpus=64)


def test_a_dqn_explores_with_its_current_epsilon():
    def venv_fn(_):
        return vecenv.DummyVecEnv([envs.Counter] * 2)

    model = vecenv.DQN("MlpPolicy", venv_fn(0), learning_starts=0, buffer_size=9)
    model.policy.q_net.q_net[-1].bias.data[1], model.exploration_rate = 1e3, 1.0
    with DistributedCollector(venv_fn, model, 1, fragment_length=20) as collector:
        assert set(next(collector.collect()).actions) == {0, 1}
        model.exploration_rate = 0.0
        assert set(list(collector.collect(160))[-1].actions) == {1}
