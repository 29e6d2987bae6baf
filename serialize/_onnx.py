"""Export of a policy and its layers as one ONNX graph."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel

from vecenv._files import replace_file
from vecenv._lazy import require
from vecenv._types import Key, PathLike
from vecenv.serialize._checkpoint import Agent
from vecenv.serialize._lean.cache import contrib_class, maskable_policy_class
from vecenv.serialize._pipeline import Pipeline
from vecenv.serialize._reading import read_agent
from vecenv.wrappers._layer import chain
from vecenv.wrappers._transforms.stack import space_parts


def export_onnx(checkpoint_dir: PathLike, output_file: PathLike) -> None:
    """Write one ONNX file that takes raw observations and returns the deterministic actions.

    Inputs, each with a batch axis: `observation` (or `observation.KEY` for each key) and, if frames are
    stacked, `episode_start` and `history` (or `history.KEY`). Outputs: `action`, and `next_history`.
    """
    require("onnx", "onnx", "export_onnx")
    graph = _Graph(read_agent(checkpoint_dir))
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


def _named(prefix: str, key: Key) -> str:
    return prefix if key is None else f"{prefix}.{key}"


class _Graph(torch.nn.Module):
    """`NormalizePolicy.predict` in torch, for tracing. Observations are dicts; the key None is a plain array."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        pipeline = Pipeline.of(chain(agent.pipeline.stand_in()))
        agent.warn_of_notes()
        self.policy: Any = agent.archive.policy("cpu")
        if isinstance(
            self.policy,
            maskable_policy_class() | contrib_class("common.recurrent.policies", "RecurrentActorCriticPolicy"),
        ):
            raise ValueError(
                f"{type(self.policy).__name__} cannot be exported: recurrent state and action masks are not supported."
            )
        space = pipeline.observation_space
        self.keys = list(space_parts(space))
        inputs = {
            _named("observation", key): np.zeros((2, *part.shape), part.dtype)
            for key, part in space_parts(space).items()
        }
        #: Each transform, and the names of its histories.
        self.stages, number = [], 0
        for transform in pipeline.transforms:
            names = {}
            if examples := transform.onnx_histories(space):
                names = {key: _named(f"history{number + 1 if number else ''}", key) for key in examples}
                inputs |= {"episode_start": np.ones(2, np.bool_), **dict(zip(names.values(), examples.values()))}
                number += 1
            self.stages.append((transform, names))
            space = transform.output_space(space)
        self.examples = {name: torch.from_numpy(array) for name, array in inputs.items()}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.examples, tensors))
        parts = {key: inputs[_named("observation", key)] for key in self.keys}
        outputs: list[torch.Tensor] = []
        for transform, names in self.stages:
            histories = {key: inputs[name] for key, name in names.items()}
            parts = transform.onnx(parts, histories, inputs.get("episode_start"))
            outputs += histories.values()
        return self._finish(self._act(parts.get(None, parts))), *outputs

    def _act(self, observation: Any) -> torch.Tensor:
        policy, space = self.policy, self.policy.action_space
        methods = ("_predict", "get_distribution", "_get_action_dist_from_latent")
        if not all(getattr(type(policy), name, None) is getattr(ActorCriticPolicy, name) for name in methods):
            return policy._predict(observation, deterministic=True)  # noqa: SLF001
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
