"""Collect fragments from whichever environments are ready, swap the policy meanwhile, and keep them on disk."""

from vecenv import PPO, SubprocVecEnv, make_vec_env
from vecenv.rollout import Fragment, RolloutCollector

with make_vec_env("CartPole-v1", 8, seed=0, vec_env_cls=SubprocVecEnv) as venv:
    untrained = PPO("MlpPolicy", venv, seed=0, device="cpu")
    trained = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(4096)

    with RolloutCollector(venv, untrained, fragment_length=64, max_staleness=0, prefetch=4) as collector:
        for number, fragment in enumerate(collector.collect(n_steps=2048)):
            fragment.metadata["env"] = "CartPole-v1"
            fragment.save(f"runs/fragments/{number}.zip")
            if number == 15:
                collector.load_weights(trained.policy.state_dict())
        print("Collection:", collector.summary)
        print("Evaluation:", collector.evaluate(episodes_per_env=2))

last = Fragment.load("runs/fragments/31.zip")
print(f"The last fragment has {len(last)} steps of environment {last.env_id}, by policy version {last.policy_version}.")
