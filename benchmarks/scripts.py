"""The training scripts that are measured."""

import dataclasses
import hashlib
import importlib
import time
from contextlib import closing

from benchmarks.contenders import make
from benchmarks.workloads import pong

_MODULES = {"SB3": "stable_baselines3", "vecenv": "vecenv", "fused": "vecenv", "SBX": "sbx"}
_CONTRIB = {"stable_baselines3": "sb3_contrib", "vecenv": "vecenv.contrib"}
_OF_CONTRIB = ("MaskablePPO", "RecurrentPPO", "QRDQN", "TQC")
#: SB3's default networks, where SBX has others.
_NETWORKS = {"DQN": [64, 64], "TD3": [400, 300]}


@dataclasses.dataclass
class Script:
    algorithm: str
    env: object
    n_envs: int
    steps: int
    #: The ratios wanted of the lean path, and of `fused=True` where that covers the script.
    target: float | None
    fused_target: float | None
    stack: bool = False
    normalize: bool = False
    policy: str = "MlpPolicy"
    settings: dict = dataclasses.field(default_factory=dict)

    @property
    def in_sbx(self):
        return self.algorithm != "A2C" and self.policy == "MlpPolicy"

    def shortened(self):
        settings = {"n_steps": 4, "batch_size": 4, "n_epochs": 1} if self.algorithm == "PPO" else {}
        steps = 104 if self.algorithm in ("DQN", "SAC", "TD3") else 8
        return dataclasses.replace(self, n_envs=min(self.n_envs, 2), steps=steps, settings=settings)

    def backend(self, name):
        return make(name, self.env, self.n_envs)

    def model(self, library, venv, device="cpu"):
        layers = importlib.import_module(
            "vecenv" if _MODULES[library] == "vecenv" else "stable_baselines3.common.vec_env"
        )
        venv = layers.VecFrameStack(venv, 4) if self.stack else venv
        venv = layers.VecNormalize(venv) if self.normalize else venv
        home = _MODULES[library]
        kind = getattr(
            importlib.import_module(_CONTRIB.get(home, home) if self.algorithm in _OF_CONTRIB else home), self.algorithm
        )
        settings = {**self.settings, "fused": True} if library == "fused" else self.settings
        if library == "SBX" and self.algorithm in _NETWORKS:
            settings = {"policy_kwargs": {"net_arch": _NETWORKS[self.algorithm]}, **settings}
        return kind(self.policy, venv, seed=0, device=device, **settings)

    def seconds(self, model, callback=None):
        start = time.perf_counter()
        model.learn(self.steps, callback)
        return time.perf_counter() - start

    def run(self, library, venv):
        """Train a new model. Return the time, and a digest of the weights."""
        seconds = self.seconds(model := self.model(library, venv))
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.policy.state_dict().values())
        return seconds, hashlib.sha256(weights).hexdigest()


# rl-zoo3's settings.
_LANDER = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
_ATARI = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01}

SCRIPTS = {
    "PPO, CartPole": Script("PPO", "CartPole-v1", 1, 4096, 2.3, 13),
    "PPO, Pendulum": Script("PPO", "Pendulum-v1", 1, 4096, 2, 12),
    "PPO, HalfCheetah": Script("PPO", "HalfCheetah-v5", 1, 4096, 2, 6, normalize=True),
    "PPO, HalfCheetah x 16": Script(
        "PPO",
        "HalfCheetah-v5",
        16,
        8192,
        1.8,
        3,
        stack=True,
        normalize=True,
        settings={"n_steps": 128, "batch_size": 512},
    ),
    "PPO, LunarLander x 16": Script("PPO", "LunarLander-v3", 16, 16384, 1.5, 3, settings=_LANDER),
    "A2C, CartPole x 8": Script("A2C", "CartPole-v1", 8, 10_000, 1.8, 5),
    "DQN, CartPole": Script("DQN", "CartPole-v1", 1, 4000, 1.5, 7),
    "SAC, Pendulum": Script("SAC", "Pendulum-v1", 1, 300, 1.2, 2.3),
    "TD3, Pendulum": Script("TD3", "Pendulum-v1", 1, 300, 1, 1.8),
    "PPO with a CNN, Pong x 8": Script("PPO", pong, 8, 1024, 1, 1.4, stack=True, policy="CnnPolicy", settings=_ATARI),
}


def run_alone(title, library, quick):
    """Return the seconds of a first and a second learn(), and this process's peak memory in MB."""
    import resource

    script = SCRIPTS[title].shortened() if quick else SCRIPTS[title]
    with closing(script.backend("vecenv auto" if _MODULES[library] == "vecenv" else "SB3 DummyVecEnv")) as venv:
        model = script.model(library, venv)
        times = [script.seconds(model) for _ in range(2)]
    return [*times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]
