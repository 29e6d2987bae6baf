"""The layouts that other libraries write: SB3, rl-zoo3, Stable Baselines 2 and OpenAI Baselines."""
