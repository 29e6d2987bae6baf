"""Train PPO on collectors in Ray actors, and save an ordinary checkpoint."""

import sys

from vecenv import VecNormalize, make_vec_env
from vecenv.rollout import DistributedPPO
from vecenv.serialize import resumable_learn

with DistributedPPO(
    "MlpPolicy", lambda index: VecNormalize(make_vec_env("CartPole-v1", 4)), n_collectors=2, n_steps=128, verbose=1
) as model:
    resumable_learn(model, int(sys.argv[1]) if sys.argv[1:] else 50_000, "runs/distributed")
