"""The fused form of each of SB3's algorithms. Importing this loads every kernel, so that none compiles later."""

import stable_baselines3 as sb3

from vecenv._algorithms.fused import a2c, dqn, ppo, sac, steps, td3  # noqa: F401
from vecenv._algorithms.fused.model import FusedModel

FORMS: dict[type, type[FusedModel]] = {
    sb3.PPO: ppo.PPO,
    sb3.A2C: a2c.A2C,
    sb3.DQN: dqn.DQN,
    sb3.SAC: sac.SAC,
    sb3.TD3: td3.TD3,
}
