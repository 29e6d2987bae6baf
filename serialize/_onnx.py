"""Export of a policy and its layers as one ONNX graph."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel

from vecenv._files import replace_file
from vecenv._lazy import require
from vecenv.serialize._loading import load_policy
from vecenv.serialize._normalize_policy import NormalizePolicy
from vecenv.wrappers._stacking import Stacker


def export_onnx(checkpoint_dir: str | os.PathLike[str], output_file: str | os.PathLike[str]) -> None:
    """Write one ONNX file that takes raw observations and returns the deterministic actions.

    Inputs, each with a batch axis: `observation` (or `observation.KEY` for each key) and, if frames are
    stacked, `episode_start` and `history` (or `history.KEY`). Outputs: `action`, and `next_history`.
    """
    require("onnx", "onnx", "export_onnx")
    graph = _Graph(load_policy("auto", checkpoint_dir))
    outputs = ["action", *(f"next_{name}" for name in graph.examples if name.startswith("history"))]
    stream = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # SB3's checks of shapes
        warnings.simplefilter("ignore", DeprecationWarning)  # the newer exporter needs onnxscript, and is far slower
        torch.onnx.export(
            graph,
            tuple(graph.examples.values()),
            stream,  # type: ignore[arg-type]
            input_names=list(graph.examples),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in [*graph.examples, *outputs]},
            opset_version=17,
            dynamo=False,
        )
    Path(output_file).parent.mkdir(parents=True, exist_ok=True)
    replace_file(Path(output_file), stream.getvalue())


def _named(prefix: str, key: Any) -> str:
    return prefix if key is None else f"{prefix}.{key}"


class _Graph(torch.nn.Module):
    """`NormalizePolicy.predict` in torch, for tracing. Observations are dicts; the key None is a plain array."""

    def __init__(self, played: NormalizePolicy) -> None:
        super().__init__()
        kind = type(played.policy)
        if any(".recurrent." in base.__module__ or ".maskable." in base.__module__ for base in kind.__mro__):
            raise ValueError(f"{kind.__name__} cannot be exported: recurrent state and action masks are not supported.")
        self.policy, self.played = played.policy, played
        space = played.observation_space
        self.parts: Any = getattr(space, "spaces", {None: space})
        inputs = {
            _named("observation", key): np.zeros((2, *part.shape), part.dtype) for key, part in self.parts.items()
        }
        self.history_names = {}
        for number, stackers in enumerate(played._stackers.values()):
            inputs["episode_start"] = np.ones(2, np.bool_)
            for key, stacker in stackers.items():
                self.history_names[stacker] = name = _named(f"history{number + 1 if number else ''}", key)
                inputs[name] = stacker.blank(2)
        self.examples = {name: torch.from_numpy(array) for name, array in inputs.items()}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.examples, tensors))
        parts = {key: inputs[_named("observation", key)] for key in self.parts}
        histories = []
        for layer in self.played._layers:
            if isinstance(layer, sb3.VecNormalize):
                for key, statistics in layer._statistics().items():
                    mean, std = torch.tensor(statistics.mean), torch.tensor(np.sqrt(statistics.var + layer.epsilon))
                    # Rounding to float32 and clipping commute, and onnxruntime clips float32 on every platform.
                    parts[key] = ((parts[key].double() - mean) / std).float().clamp(-layer.clip_obs, layer.clip_obs)
            elif isinstance(layer, sb3.VecFrameStack):
                for key, stacker in self.played._stackers[layer].items():
                    earlier = inputs[self.history_names[stacker]]
                    history, parts[key] = _stack(stacker, earlier, parts[key], inputs["episode_start"])
                    histories.append(history)
            elif isinstance(layer, sb3.VecTransposeImage):
                for key in vars(layer).get("image_space_keys", [None]):
                    parts[key] = parts[key].permute(0, 3, 1, 2)
            else:
                parts = {None: parts[layer.key]}
        return self._finish(self._act(parts.get(None, parts))), *histories

    def _act(self, observation: Any) -> torch.Tensor:
        policy, space = self.policy, self.policy.action_space
        methods = ("_predict", "get_distribution", "_get_action_dist_from_latent")
        if not all(getattr(type(policy), name, None) is getattr(ActorCriticPolicy, name) for name in methods):
            return policy._predict(observation, deterministic=True)
        # Going round the distribution leaves its softmax and broadcasts out of the graph.
        features = BaseModel.extract_features(policy, observation, policy.pi_features_extractor)
        outputs = policy.action_net(policy.mlp_extractor.forward_actor(features))
        if isinstance(space, spaces.Discrete):
            return outputs.argmax(1)
        if isinstance(space, spaces.MultiDiscrete):
            return torch.stack([logits.argmax(1) for logits in outputs.split(space.nvec.tolist(), 1)], 1)
        if isinstance(space, spaces.MultiBinary):
            return (outputs > 0).float()
        return outputs.tanh() if policy.squash_output else outputs

    def _finish(self, actions: torch.Tensor) -> torch.Tensor:
        space = self.policy.action_space
        if not isinstance(space, spaces.Box):
            return actions
        if len(space.shape) != 1:
            actions = actions.reshape(-1, *space.shape)
        low, high = torch.tensor(space.low).float(), torch.tensor(space.high).float()
        if self.policy.squash_output:
            return low + 0.5 * (actions + 1.0) * (high - low)
        return torch.minimum(torch.maximum(actions, low), high)


def _stack(
    stacker: Stacker, history: torch.Tensor, frame: torch.Tensor, starts: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the next history, and the stack."""
    axis, width = stacker.axis + 1, stacker.shape[stacker.axis]
    older = history.narrow(axis, width, (stacker.depth - 1) * width)
    # onnxruntime selects among few dtypes, so the others go through one of those.
    carrier = older if stacker.dtype.name in ("uint8", "int32", "int64", "float32", "float64") else older.double()
    older = torch.where(starts.reshape(-1, *[1] * len(stacker.shape)), torch.zeros((), dtype=carrier.dtype), carrier)
    history = torch.cat([older.to(history.dtype), frame.to(history.dtype)], axis)
    if stacker.n_offset == 1:
        return history, history
    return history, torch.cat(
        [history.narrow(axis, i * width, width) for i in range(0, stacker.depth, stacker.n_offset)], axis
    )
