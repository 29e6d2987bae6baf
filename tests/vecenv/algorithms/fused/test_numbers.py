"""fused=True keeps SB3's run, up to rounding."""

import copy
import importlib.util
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
import yaml
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

import vecenv
from tests.conftest import on
from tests.envs import CONTINUOUS, VECTOR, Sampled, cartpole
from tests.oracle import assert_same, weights_of
from tests.vecenv.algorithms.fused.closeness import assert_runs_like_stock
from tests.vecenv.algorithms.models import ACTIONS, build

OBSERVATIONS = [VECTOR, spaces.Box(-1, 1, (2, 3), np.float64), spaces.Discrete(4), spaces.MultiDiscrete([2, 3])]
OBSERVATIONS += [spaces.MultiBinary(3), spaces.Dict(a=VECTOR, b=spaces.Discrete(3))]
# With a tiny `eps`, a gradient that is all rounding error takes a full step.
OPTIMIZERS = [
    (torch.optim.Adam, {}),
    (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.8, 0.9)}),
    (torch.optim.AdamW, {"weight_decay": 0.5}),
    (torch.optim.RMSprop, {}),
    (torch.optim.RMSprop, {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    (RMSpropTFLike, {}),
    (RMSpropTFLike, {"momentum": 0.5, "centered": True}),
]


@st.composite
def scripts(draw, name):
    def one_of(*values):
        return draw(st.sampled_from(values))

    observed, actions, (optimizer, rest) = one_of(*OBSERVATIONS), one_of(*ACTIONS[name]), one_of(*OPTIMIZERS)
    widths, on_policy = st.lists(st.integers(2, 20), max_size=3), name in ("PPO", "A2C")
    policy = {
        "activation_fn": one_of(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
        "net_arch": draw(
            widths if name == "DQN" else st.fixed_dictionaries({"pi": widths, "vf" if on_policy else "qf": widths})
        ),
        "optimizer_class": optimizer,
        "optimizer_kwargs": {"eps": 1e-4, **rest},
    }
    options = {"learning_rate": one_of(3e-3, lambda left: 3e-3 * (left + 0.1)), "gamma": one_of(0.99, 0.5)}
    if name in ("PPO", "A2C", "SAC") and actions is CONTINUOUS and draw(st.booleans()):
        options |= {"use_sde": True, "sde_sample_freq": one_of(-1, 2)}
        policy |= {"use_expln": one_of(False, True), "log_std_init": one_of(-2, -1)}
        policy |= {"full_std": one_of(True, False), "squash_output": one_of(False, True)} if on_policy else {}
    if on_policy:
        options |= {"ent_coef": one_of(0, 0.1), "max_grad_norm": one_of(0.5, 50), "gae_lambda": one_of(0.9, 1.0)}
        options |= {"normalize_advantage": one_of(True, False), "vf_coef": one_of(0.5, 2)}
        policy["share_features_extractor"] = one_of(True, False)
    else:
        options |= {"gradient_steps": one_of(1, -1), "tau": one_of(0.005, 0.5)}
        options["n_steps"] = 1 if isinstance(observed, spaces.Dict) else one_of(1, 3)
    if name == "PPO":
        options |= {
            "clip_range": one_of(0.2, 0.003),
            "clip_range_vf": one_of(None, 0.01),
            "target_kl": one_of(None, 1e-4),
        }
    elif name == "DQN":
        options |= {"target_update_interval": 4, "max_grad_norm": one_of(10, 0.1), "exploration_final_eps": 0.3}
    elif name == "SAC":
        options |= {"ent_coef": one_of("auto", "auto_0.3", 0.2), "target_update_interval": one_of(1, 2)}
    if name in ("SAC", "TD3", "DDPG"):
        policy["n_critics"] = one_of(2, 1, 3)
        noise = one_of(None, NormalActionNoise, OrnsteinUhlenbeckActionNoise)
        options["action_noise"] = noise and noise(np.zeros(2), np.full(2, 0.1))
    return {
        "env_fn": partial(Sampled, observed, actions),
        "n_envs": one_of(2, 1, 3),
        "policy": "MultiInputPolicy" if isinstance(observed, spaces.Dict) else "MlpPolicy",
        "layers": one_of(vecenv.VecNormalize, vecenv.VecCheckNan) if observed is VECTOR else lambda venv: venv,
        "policy_kwargs": policy,
        **options,
    }


@pytest.mark.parametrize("name", ACTIONS)
@settings(max_examples=25)
@given(data=st.data())
def test_gradients_weights_optimizers_and_logs_are_sb3s(name, data):
    assert_runs_like_stock(name, **data.draw(scripts(name)))


class Mirrored(ReplayBuffer):
    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        return samples._replace(rewards=-samples.rewards)


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3"])
def test_any_replay_buffer_serves(name):
    assert_runs_like_stock(name, replay_buffer_class=Mirrored)
    assert_runs_like_stock(name, optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False})
    goals = partial(BitFlippingEnv, 3, continuous=name != "DQN", max_steps=3)
    assert_runs_like_stock(name, env_fn=goals, policy="MultiInputPolicy", replay_buffer_class=sb3.HerReplayBuffer)


@pytest.mark.parametrize("name", ACTIONS)
def test_predict_gives_sb3s_actions(name):
    def script(model):
        batch = model.learn(24).get_env().reset()
        return [model.predict(each, deterministic=flag)[0] for each in (batch, batch[0]) for flag in (True, False)]

    assert_runs_like_stock(name, script)


@on("subproc", "packed", "caller", "ray")
def test_every_backend_gives_the_same_bits(backend):
    runs = [build(vecenv.PPO, cartpole, 3, each, fused=True).learn(108) for each in (vecenv.DummyVecEnv, backend)]
    assert_same(*map(weights_of, runs))


def test_a_callback_changes_no_bit():
    for kind in (vecenv.PPO, vecenv.SAC):
        runs = [build(kind, fused=True).learn(48, callback) for callback in (None, lambda *_: True)]
        assert_same(*map(weights_of, runs))


class Goals(Sampled):
    def __init__(self, actions):
        super().__init__(spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR), actions)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)


@pytest.mark.parametrize("name", ACTIONS)
def test_every_entry_of_rl_zoo3_without_images_runs_fused(name):
    """The environments are stand-ins, and the sizes are cut down. The fixture makes a fallback an error."""
    zoo = Path(importlib.util.find_spec("rl_zoo3").origin).parent
    entries = yaml.safe_load((zoo / "hyperparams" / f"{name.lower()}.yml").read_text()).values()
    kept = ("policy", "policy_kwargs", "use_sde", "use_rms_prop", "replay_buffer_class", "optimize_memory_usage")
    distinct = {str([entry.get(key) for key in kept]): entry for entry in entries if entry["policy"] != "CnnPolicy"}
    assert distinct
    for entry in distinct.values():
        options = {key: copy.deepcopy(entry[key]) for key in kept if key in entry}
        for key in {"policy_kwargs", "replay_buffer_class"} & options.keys():
            names = {"nn": nn, "th": torch, "gym": gym, "RMSpropTFLike": RMSpropTFLike, **vars(sb3)}
            options[key] = eval(options[key], names) if isinstance(options[key], str) else options[key]
        goals, actions = options["policy"] == "MultiInputPolicy", ACTIONS[name][0]
        env_fn = partial(Goals, actions) if goals else partial(Sampled, VECTOR, actions, 4)
        model = build(getattr(vecenv, name), env_fn, 1, fused=True, **options).learn(12)
        assert model._n_updates > 0
