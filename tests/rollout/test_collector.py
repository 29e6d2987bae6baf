import copy
import itertools
import logging
import time
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.logger import Logger

import vecenv
from tests import envs
from tests.conftest import QUICKEST, on
from tests.envs import Counter, Jittery, Sampled
from tests.oracle import ROOT, assert_same, statistics_of
from tests.serialize.agents import actions_of, bare_env, trained
from vecenv.rollout import Fragment, RolloutCollector
from vecenv.serialize import NormalizePolicy


def zeros(observations):
    return np.zeros(len(observations), int)


def _first(collector, per_env):
    """Each environment's first fragments."""
    found = [[] for _ in range(collector.venv.num_envs)]
    for fragment in collector.collect():
        found[fragment.env_id].append(fragment)
        if min(map(len, found)) >= per_env:
            return [fragments[:per_env] for fragments in found]


@on("dummy", "subproc", "packed", "ray")
@pytest.mark.parametrize("prefetch", [0, 3])
def test_each_trajectory_equals_the_synchronous_one(backend, prefetch):
    def policy(observations):
        return (observations.sum(1) > 0).astype(int)

    env_fns = [lambda: Jittery(Sampled(envs.VECTOR))] * 3
    ours, theirs = vecenv.VecFrameStack(backend(env_fns), 2), sb3.VecFrameStack(sb3.DummyVecEnv(env_fns), 2)
    ours.seed(0), theirs.seed(0)
    steps, observations = [], theirs.reset().copy()
    for _ in range(20):
        following, rewards, dones, infos = theirs.step(actions := policy(observations))
        reached = [info.get("terminal_observation", row) for info, row in zip(infos, following)]
        steps.append(
            (observations, actions, rewards, dones, [info["TimeLimit.truncated"] for info in infos], np.array(reached))
        )
        observations = following.copy()
    with RolloutCollector(ours, policy, fragment_length=5, prefetch=prefetch) as collector:
        for index, fragments in enumerate(_first(collector, 4)):
            for name, expected in zip(
                ("observations", "actions", "rewards", "dones", "truncated", "next_observations"), zip(*steps)
            ):
                assert_same(
                    np.concatenate([getattr(fragment, name) for fragment in fragments]),
                    np.array(expected)[:, index],
                    name,
                )
            assert [
                len(list(run)) for _, run in itertools.groupby(np.concatenate([f.episode_ids for f in fragments]))
            ] == [7, 7, 6]
    assert ours.step(np.zeros(3, int))[0].shape == (3, 6)  # nothing is left in flight


@pytest.mark.parametrize(
    ("algorithm", "space"),
    [("RecurrentPPO", "vector"), ("MaskablePPO", "vector"), ("SAC", "dict"), ("DQN", "image"), ("PPO", "image")],
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_any_sb3_policy_acts_as_it_does_in_step(algorithm, space, wrapped):
    model = trained(algorithm, "stack", space)
    expected = actions_of(model, model.get_env(), 14, algorithm == "MaskablePPO")
    env_fns = [lambda env=env: Jittery(env) for env in bare_env(algorithm, space).envs]
    with vecenv.SubprocVecEnv(env_fns, QUICKEST) as bare:
        bare.seed(5)
        venv, policy = (bare, NormalizePolicy(model)) if wrapped else (vecenv.VecFrameStack(bare, 2), model)
        for index, episodes in enumerate(_first(RolloutCollector(venv, policy, deterministic=True), 2)):
            actions = np.concatenate([episode.actions for episode in episodes])
            actions = actions.clip(envs.CONTINUOUS.low, envs.CONTINUOUS.high) if actions.ndim > 1 else actions
            assert np.allclose(actions, expected[:, index], atol=1e-5)


def test_values_log_probabilities_and_starting_state_reproduce():
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    model = trained("RecurrentPPO", "bare")
    [fragments] = _first(
        RolloutCollector(bare_env("PPO", n_envs=1), model, fragment_length=4, denormalize_values=lambda v: v * 10), 8
    )
    assert [any(part.any() for part in fragment.initial_state) for fragment in fragments] == [False] + [True] * 6 + [
        False
    ]
    for fragment in fragments:
        state = [torch.tensor(part[:, None]) for part in fragment.initial_state]
        inputs = map(torch.tensor, (fragment.observations, fragment.actions))
        values, log_probs, _ = model.policy.evaluate_actions(
            *inputs, RNNStates(state[:2], state[2:]), torch.tensor(fragment.episode_starts).float()
        )
        assert np.allclose(fragment.values, 10 * values.detach().numpy()[:, 0], atol=1e-4)
        assert np.allclose(fragment.log_probs, log_probs.detach().numpy(), atol=1e-4)


def test_collecting_by_steps_and_by_episodes_and_the_reports(caplog):
    caplog.set_level(logging.INFO, "vecenv")
    seen = []
    venv = vecenv.VecNormalize(vecenv.DummyVecEnv([partial(Counter, 2), partial(Counter, 4)]))
    with RolloutCollector(venv, zeros, on_step=lambda env_id, *_: seen.append(env_id)) as collector:
        assert [len(episode) for episode in collector.collect(n_episodes=2)] == [2, 2]
        assert [len(episode) for episode in collector.collect(7)] == [4, 2, 2]
    summary = collector.summary
    assert (summary.steps, summary.samples, summary.episodes, len(seen)) == (16, 12, 6, 16)
    assert (summary.return_mean, summary.return_std) == pytest.approx((np.mean([3, 3, 10]), np.std([3, 3, 10])))
    assert "16 steps" in caplog.text
    collector.monitor.write(logger := Logger(None, []))
    assert (logger.name_to_value["pipeline/inference_calls"], logger.name_to_value["pipeline/queue_length"]) == (8, 1)
    assert min(collector.monitor.env_seconds, collector.monitor.wait_seconds, collector.monitor.inference_seconds) > 0
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect(1)


def test_swapped_weights_take_effect_and_stale_data_is_dropped():
    model = trained("A2C", "bare")
    collector = RolloutCollector(bare_env("A2C"), model, fragment_length=3, max_staleness=1, deterministic=True)
    next(collector.collect())  # the other environment's fragment stays queued
    weights = copy.deepcopy(model.policy.state_dict())
    weights["action_net.bias"][2] = 1e3
    collector.load_weights(weights, version=2)
    [fragment] = collector.collect(3)
    assert (fragment.policy_version, fragment.actions.tolist(), collector.summary.dropped_stale) == (2, [2, 2, 2], 1)
    with pytest.raises(ValueError, match="must not go back"):
        collector.load_weights(weights, version=1)


def test_a_source_of_weights_is_polled():
    updates = iter([None, (4, lambda observations: zeros(observations) + 1), (3, zeros)])
    collector = RolloutCollector(
        vecenv.DummyVecEnv([Counter]), zeros, weights_source=lambda: next(updates, None), poll_interval=0
    )
    [episode] = collector.collect(n_episodes=1)
    assert (episode.policy_versions.tolist(), episode.actions.tolist()) == ([0, 4, 4, 4, 4], [0, 1, 1, 1, 1])


def test_a_slow_consumer_causes_back_pressure():
    with RolloutCollector(vecenv.DummyVecEnv([Counter]), zeros, fragment_length=2, prefetch=3) as collector:
        fragments = collector.collect()
        next(fragments)
        while collector.monitor.queue_length < 3:
            time.sleep(0.01)
        time.sleep(0.2)
        assert collector.summary.steps == 2 * (1 + 3)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_reaches_the_consumer_and_a_restart_drops_its_fragment(prefetch, tmp_path):
    with pytest.raises(ValueError, match="joint out of range"):
        list(
            RolloutCollector(
                vecenv.DummyVecEnv([partial(envs.Faulty, "raise", "step")]), zeros, prefetch=prefetch
            ).collect(9)
        )
    with vecenv.SubprocVecEnv([partial(envs.Faulty, "kill", "step", tmp_path)], QUICKEST, on_failure="restart") as venv:
        collector = RolloutCollector(venv, zeros, prefetch=prefetch)
        assert [episode.rewards.tolist() for episode in collector.collect(9)] == [[1, 2, 3, 4, 5]] * 2
    assert (collector.summary.dropped_abnormal, collector.summary.return_mean) == (1, 15)


@on("fork")
def test_evaluation_favours_no_short_episodes_and_changes_nothing(backend):
    venv = vecenv.VecNormalize(backend([partial(Counter, 1), partial(Counter, 4, delay=0.01)]))
    collector = RolloutCollector(venv, zeros, fragment_length=1000)
    before = statistics_of(venv)
    summary = collector.evaluate(3)
    assert (summary.episodes, summary.steps, summary.samples, summary.return_mean) == (6, 15, 0, pytest.approx(5.5))
    assert_same(statistics_of(venv), before)
    assert venv.training


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("case", ["recurrent", "tuple", "discrete"])
def test_fragments_round_trip_through_a_file(case, compress, tmp_path):
    if case == "recurrent":
        venv, policy = bare_env("PPO", "dict"), trained("RecurrentPPO", "bare", "dict")
    else:
        venv = vecenv.DummyVecEnv([partial(Sampled, envs.TUPLE if case == "tuple" else envs.TUPLE[1])])
        policy = lambda _: [0]  # noqa: E731
    fragment = next(RolloutCollector(venv, policy, fragment_length=9).collect())
    fragment.metadata["run"] = {"name": "é", "lr": 0.1}
    fragment.save(path := tmp_path / "a/fragment.zip", compress=compress)
    assert_same(vars(Fragment.load(path)), vars(fragment))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"fragment\.zip cannot be read: it is cut short"):
        Fragment.load(path)


def test_fragment_format_version_1_still_opens():
    fragment = Fragment.load(ROOT / "tests/fixtures/fragment_v1.zip")
    assert (fragment.observations[:, 0].tolist(), fragment.next_observations[:, 0].tolist()) == (
        [0, 1, 2, 3, 4, 0],
        [1, 2, 3, 4, 5, 1],
    )
    assert (fragment.episode_ids.tolist(), fragment.values, fragment.metadata) == (
        [0] * 5 + [1],
        None,
        {"env": "Counter"},
    )
