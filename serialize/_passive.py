"""Tells whether a user's own `VecEnvWrapper` plainly leaves observations and actions alone."""

import ast
import inspect
import textwrap
from typing import Any

from stable_baselines3.common import vec_env as sb3

from vecenv.wrappers._vec_episode_hooks import VecEpisodeHooks


def is_passive(layer: sb3.VecEnvWrapper) -> bool:
    """True only where the source shows it. In any doubt the layer counts as one that changes them."""
    if type(layer) in (sb3.VecMonitor, sb3.VecCheckNan, sb3.VecVideoRecorder, VecEpisodeHooks):
        return True
    kind = type(layer)
    return (
        layer.observation_space == layer.venv.observation_space
        and layer.action_space == layer.venv.action_space
        and kind.step is sb3.VecEnv.step
        and kind.step_async is sb3.VecEnvWrapper.step_async
        and hands_on(kind.reset, "self.venv.reset()")
        and hands_on(kind.step_wait, "self.venv.step_wait()")
    )


def hands_on(method: Any, call: str) -> bool:
    """Whether `method` returns the observations that `call` gives it, and does nothing else with them."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))))
    except (OSError, TypeError, SyntaxError):
        return False

    def observations(node: Any) -> str:
        return ast.unparse(node.elts[0] if isinstance(node, ast.Tuple) else node) if node else ""

    bound = [observations(n.targets[0]) for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.value) == call]
    returned = [observations(node.value) for node in nodes if isinstance(node, ast.Return)]
    mentions = sum(isinstance(node, ast.Name) and node.id in bound for node in nodes)
    return (
        bool(returned)
        and all(value == call or (value in bound and value.isidentifier()) for value in returned)
        and mentions == len(bound) + sum(value in bound for value in returned)
    )
