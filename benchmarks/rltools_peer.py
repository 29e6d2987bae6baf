"""RLtools on Pendulum with SB3's default settings. It is a program of its own, as RLtools refuses to run beside torch.

Usage: python -m benchmarks.rltools_peer PPO|SAC|TD3 STEPS TANH|FAST_TANH. It prints the seconds of compiling,
and of training.
"""

import json
import sys
import time

import gymnasium as gym
import rltools


def _pendulum():
    env = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
    env.reset(seed=0)
    return env


def _settings(algorithm, steps, activation):
    if algorithm == "PPO":
        tanh = {f"{part}_ACTIVATION_FUNCTION": activation for part in ("ACTOR", "CRITIC")}
        rollout = {"N_ENVIRONMENTS": 1, "ON_POLICY_RUNNER_STEPS_PER_ENV": 2048, "TOTAL_STEP_LIMIT": steps}
        return {**tanh, **rollout, "OPTIMIZER_ALPHA": 3e-4, "ACTION_ENTROPY_COEFFICIENT": 0.0}
    width = 256 if algorithm == "SAC" else 346  # its layers have one width, and 346² is about TD3's 400 x 300
    sizes = {
        f"{part}_{size}": n for part in ("ACTOR", "CRITIC") for size, n in (("HIDDEN_DIM", width), ("BATCH_SIZE", 256))
    }
    # It must collect a batch before its first update. It makes as many updates as SB3 does after its 100 steps.
    return {**sizes, "N_WARMUP_STEPS": 256, "STEP_LIMIT": steps + 156}


if __name__ == "__main__":
    algorithm, start = sys.argv[1], time.perf_counter()
    settings = {"enable_evaluation": False, "force_recompile": True, "EPISODE_STEP_LIMIT": 200}
    state = getattr(rltools, algorithm)(
        _pendulum, **settings, **_settings(algorithm, int(sys.argv[2]), sys.argv[3])
    ).State(0)
    compiled = time.perf_counter()
    while not state.step():
        pass
    print(json.dumps([compiled - start, time.perf_counter() - compiled]))
