"""Small trained agents."""

from functools import partial

import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces

import vecenv
from tests import envs

LAYERS = {
    "bare": lambda venv: venv,
    "normalize": vecenv.VecNormalize,
    "stack, normalize": lambda venv: vecenv.VecNormalize(vecenv.VecFrameStack(venv, 3), clip_obs=1.5),
    "normalize, stride": lambda venv: vecenv.VecFrameStack(vecenv.VecNormalize(venv), 2, n_offset=3),
    "stack": lambda venv: vecenv.VecFrameStack(venv, 2),
    "stack, some keys": lambda venv: vecenv.VecNormalize(vecenv.VecFrameStack(venv, 2), norm_obs_keys=["vector"]),
}
SPACES = {"vector": envs.VECTOR, "image": envs.IMAGE, "dict": envs.DICT}
CORE = ["PPO", "A2C", "SAC", "TD3", "DDPG", "DQN"]


def bare_env(algorithm, space="vector", n_envs=2, actions=None):
    discrete = algorithm in ("DQN", "QRDQN", "A2C", "MaskablePPO")
    return vecenv.DummyVecEnv(
        [partial(envs.Sampled, SPACES[space], actions or (spaces.Discrete(3) if discrete else envs.CONTINUOUS))]
        * n_envs
    )


def trained(algorithm="PPO", layers="stack, normalize", space="vector", actions=None, seed=0, **settings):
    kind = getattr(stable_baselines3, algorithm, None) or getattr(sb3_contrib, algorithm)
    policy = (
        {"vector": "Mlp", "image": "Cnn", "dict": "MultiInput"}[space]
        + "Lstm" * (algorithm == "RecurrentPPO")
        + "Policy"
    )
    if algorithm == "ARS":
        settings = {"n_delta": 2, "zero_policy": False, **settings}
    elif issubclass(kind, stable_baselines3.common.off_policy_algorithm.OffPolicyAlgorithm):
        settings = {"learning_starts": 16, "batch_size": 8, "buffer_size": 100, "train_freq": 4, **settings}
    else:
        settings = {"n_steps": 16, **({} if algorithm == "A2C" else {"batch_size": 32}), **settings}
    policy_kwargs = {"net_arch": [16], **settings.pop("policy_kwargs", {})}
    if space != "vector":
        policy_kwargs["features_extractor_kwargs"] = {"features_dim" if space == "image" else "cnn_output_dim": 16}
    if algorithm == "RecurrentPPO":
        policy_kwargs["lstm_hidden_size"] = 8
    venv = bare_env(algorithm, space, 1 if algorithm == "ARS" else 2, actions)
    venv = LAYERS[layers](venv) if isinstance(layers, str) else layers(venv)
    return kind(policy, venv, seed=seed, policy_kwargs=policy_kwargs, **settings).learn(32)


def actions_of(policy, venv, n_steps, masked=False):
    """The deterministic actions over `n_steps` steps, across episode ends."""
    if normalizer := vecenv.unwrap_vec_normalize(venv):
        normalizer.training = False
    venv.seed(5)
    observations, state, starts, actions = venv.reset(), None, np.ones(venv.num_envs, bool), []
    for _ in range(n_steps):
        masks = {"action_masks": np.stack(venv.env_method("action_masks"))} if masked else {}
        masks = {"action_masks": None} if masked is None else masks
        action, state = policy.predict(observations, state, starts, deterministic=True, **masks)
        observations, _, starts, _ = venv.step(action)
        actions.append(action)
    return np.array(actions)
