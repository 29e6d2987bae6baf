"""What was trained is what is played."""

import json
import pickle
import random

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import vecenv
from tests import envs
from tests.oracle import assert_same, run_script, statistics_of
from tests.serialize.agents import CORE, actions_of, bare_env, trained
from vecenv.serialize import NormalizePolicy, load_policy, load_vec_normalize, save_stable_model

_VECTOR = ["bare", "stack, normalize", "normalize, stride"]
_CASES = {name: [(name, layers, "vector") for layers in _VECTOR] + [(name, "stack", "image")] for name in CORE}
_CASES["PPO"] += [("PPO", "stack, some keys", "dict"), ("PPO", "bare", "image")]
_CASES["contrib"] = [
    (name, "stack, normalize", "vector")
    for name in ("RecurrentPPO", "MaskablePPO", "TQC", "QRDQN", "TRPO", "CrossQ", "ARS")
]


@pytest.mark.extended
def test_a_new_process_gives_the_same_actions(tmp_path):
    cases, n_steps = [row for rows in _CASES.values() for row in rows], 100
    expected = []
    for number, row in enumerate(cases):
        model = trained(*row)
        save_stable_model(tmp_path / str(number), model)
        expected.append(actions_of(model, model.get_env(), n_steps, row[0] == "MaskablePPO"))
    code = f"""
        import numpy as np, torch
        from tests.serialize.agents import actions_of, bare_env
        from vecenv.serialize import load_policy
        torch.set_num_threads(1)
        for number, (algorithm, _, space) in enumerate({cases}):
            with load_policy(algorithm.lower(), str(number)) as policy:
                venv = bare_env(algorithm, space, 1 if algorithm == "ARS" else 2)
                np.save(f"{{number}}.npy", actions_of(policy, venv, {n_steps}, algorithm == "MaskablePPO"))
    """
    run_script(tmp_path, code)
    for number, actions in enumerate(expected):
        assert_same(np.load(tmp_path / f"{number}.npy"), actions, str(cases[number]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = trained(), tmp_path_factory.mktemp("saved")
    save_stable_model(folder, model)
    return model, folder, actions_of(model, model.get_env(), 20)


def test_stock_sb3_opens_the_files_without_vecenv(saved, tmp_path):
    code = """
        sys.modules["vecenv"] = None
        from functools import partial
        from stable_baselines3 import PPO
        from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
        from tests import envs
        venv = VecFrameStack(DummyVecEnv([partial(envs.Sampled, envs.VECTOR, envs.CONTINUOUS)]), 3)
        venv = VecNormalize.load(sys.argv[1] + "/vec_normalize.pkl", venv)
        print(venv.obs_rms.count, venv.clip_obs, PPO.load(sys.argv[1] + "/model.pkl", venv).learn(32).num_timesteps)
    """
    assert run_script(tmp_path, code, saved[1]).stdout == f"{saved[0].get_env().obs_rms.count} 1.5 32\n"


def test_evaluate_policy_accepts_it_and_changes_no_statistics(saved):
    model, folder, _ = saved
    policy = NormalizePolicy.load(folder / "model.pkl")
    scores = []
    for player, venv in ((policy, bare_env("PPO")), (model, model.get_env())):
        venv.seed(0)
        venv.norm_reward = False
        scores.append(evaluate_policy(player, venv, warn=False))
    assert scores[0] == scores[1]
    assert_same(statistics_of(policy.vec_normalize), statistics_of(model.get_env()))


def test_one_observation_at_a_time_in_any_dtype(saved):
    policy, venv = load_policy("ppo", saved[1]), bare_env("PPO", n_envs=1)
    batched = actions_of(policy, venv, 6)
    env, state = venv.envs[0], None
    observation, _ = env.reset(seed=5)
    for t, expected in enumerate(batched):
        action, state = policy.predict(observation.tolist(), state, t == 0, deterministic=True)
        assert_same(action, expected[0])
        observation = env.step(action)[0]


def test_a_stacking_policy_never_guesses(saved):
    policy, observations = load_policy("auto", saved[1]), np.zeros((2, 3))
    with pytest.raises(ValueError, match="needs episode_start"):
        policy.predict(observations)
    with pytest.raises(ValueError, match="needs the state"):
        policy.predict(observations, None, [True, False])
    with pytest.raises(ValueError, match="state is not what this policy returned"):
        policy.predict(observations, policy.predict(observations[0], None, True)[1], [False, False])
    with pytest.raises(ValueError, match=r"bare environment's observations, of shape \(3,\)"):
        policy.predict(np.zeros((2, 9)), None, [True, True])


def test_only_the_layers_that_venv_lacks_are_applied(saved):
    model, folder, expected = saved
    for venv in (bare_env("PPO"), sb3.VecFrameStack(vecenv.VecMonitor(bare_env("PPO")), 3)):
        assert_same(actions_of(load_policy("ppo", folder, venv), venv, 20), expected)
    frozen = load_vec_normalize(folder, venv)
    assert not frozen.training
    assert_same(actions_of(model, frozen, 20), expected)
    for refuse in (lambda: load_policy("ppo", folder, frozen), lambda: load_vec_normalize(folder, frozen)):
        with pytest.raises(ValueError, match="already normalized.*twice"):
            refuse()
    with pytest.raises(ValueError, match=r"VecFrameStack\(2.*not the first of those used in training"):
        load_policy("ppo", folder, vecenv.VecFrameStack(bare_env("PPO"), 2))
    with pytest.raises(ValueError, match=r"observations of shape \(4,\), but training had \(3,\)"):
        load_policy("ppo", folder, envs.cartpole())
    with pytest.raises(ValueError, match="holds a ppo model, not sac"):
        load_policy("sac", folder)


@pytest.mark.parametrize("layers", ["stack, normalize", "normalize, stride"])
def test_wrapping_a_model_or_policy_in_memory(layers, tmp_path):
    model = trained(layers=layers)
    venv, expected = model.get_env(), actions_of(model, model.get_env(), 20)
    model.save(tmp_path / "plain")
    save_stable_model(tmp_path / "again", PPO.load(tmp_path / "plain"), venv)
    for policy in (
        NormalizePolicy(model, model.get_vec_normalize_env()),
        NormalizePolicy(model.policy, venv),
        load_policy("ppo", tmp_path / "again"),
    ):
        assert_same(actions_of(policy, bare_env("PPO"), 20), expected)


def test_loading_leaves_the_global_generators_alone(saved):
    def states():
        return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()

    np.random.rand(), random.random(), torch.rand(1)
    before = states()
    load_policy("auto", saved[1])
    assert states() == before


class Doubling(vecenv.VecEnvWrapper):
    def reset(self):
        return self.venv.reset() * 2

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        obs *= 2
        return obs, rewards, dones, infos


class Bonus(vecenv.VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        return obs, rewards + 1, dones, infos


def test_a_users_layer_that_changes_observations_must_be_supplied(tmp_path):
    model = trained(layers=lambda venv: vecenv.VecNormalize(Bonus(Doubling(venv))))
    save_stable_model(tmp_path, model)
    assert [layer["type"] for layer in json.loads((tmp_path / "manifest.json").read_text())["layers"]] == [
        "custom",
        "custom",
        "normalize",
    ]
    for venv in (None, bare_env("PPO")):
        with pytest.raises(ValueError, match="Doubling.*venv must supply it"):
            load_policy("ppo", tmp_path, venv, ignore_layers=[Bonus])
    venv = Doubling(bare_env("PPO"))
    assert_same(
        actions_of(load_policy("ppo", tmp_path, venv, ignore_layers=[Bonus]), venv, 20),
        actions_of(model, model.get_env(), 20),
    )


def test_a_users_layer_outside_the_normalizer_brings_the_saved_statistics(tmp_path):
    model = trained(layers=lambda venv: Doubling(vecenv.VecNormalize(venv)))
    save_stable_model(tmp_path, model)
    venv = Doubling(load_vec_normalize(tmp_path, bare_env("PPO")))
    assert_same(actions_of(load_policy("ppo", tmp_path, venv), venv, 20), actions_of(model, model.get_env(), 20))
    venv.venv.clip_obs = 1.0
    with pytest.raises(ValueError, match="than that of training: clip_obs"):
        load_policy("ppo", tmp_path, venv)
    with pytest.raises(ValueError, match="other settings or statistics.*variances"):
        load_policy("ppo", tmp_path, Doubling(vecenv.VecNormalize(bare_env("PPO"))))


def test_sb3s_layers_two_normalizers_and_an_extracted_key_are_replayed(tmp_path):
    def layers(venv):
        return sb3.VecNormalize(
            sb3.VecFrameStack(sb3.VecNormalize(sb3.VecExtractDictObs(venv, "vector")), 2), norm_obs=False
        )

    model = PPO("MlpPolicy", layers(bare_env("PPO", "dict")), n_steps=32).learn(32)
    save_stable_model(tmp_path, model)
    model.get_env().venv.venv.training = False
    assert_same(
        actions_of(load_policy("ppo", tmp_path), bare_env("PPO", "dict"), 20), actions_of(model, model.get_env(), 20)
    )


def test_a_loaded_dqn_explores_only_when_asked_to(tmp_path):
    save_stable_model(tmp_path, trained("DQN", "normalize", exploration_final_eps=1.0))
    policy = load_policy("dqn", tmp_path, Monitor(envs.Sampled(envs.VECTOR)))
    assert [
        len({int(policy.predict(np.ones(3), deterministic=flag)[0]) for _ in range(80)}) for flag in (True, False)
    ] == [1, 3]
