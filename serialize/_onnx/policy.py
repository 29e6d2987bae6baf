"""Plays a file that `export_onnx` wrote, on onnxruntime alone."""

import json
from typing import Any

import numpy as np

from vecenv._batches import by_key
from vecenv._files import naming
from vecenv._lazy import require
from vecenv._types import Observations

#: The entry of the file's metadata that describes its inputs, spaces and environment, as JSON.
METADATA_KEY = "vecenv"
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxPolicy:
    """Has the `predict` of a policy, for batches. Its state is the histories and the recurrent state, by name."""

    def __init__(self, content: bytes, path: object) -> None:
        runtime = require("onnxruntime", "onnx", f"Playing {path}")
        with naming(path):
            try:
                self._session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
            except Exception as error:
                raise ValueError(f"it is cut short, or is not an ONNX file that runs here ({error})") from error
            self.inputs = {entry.name: entry for entry in self._session.get_inputs()}
            self._outputs = [entry.name for entry in self._session.get_outputs()]
            if self._outputs[0] != "action":
                raise ValueError("vecenv did not export it: its first output is not `action`")
        self.metadata = json.loads(self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))

    def predict(
        self,
        observation: Observations,
        state: dict[str, np.ndarray] | None,
        episode_start: np.ndarray,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        given: dict[str, Any] = {"episode_start": episode_start, "action_masks": action_masks, **(state or {})}
        given |= {"observation" if k is None else f"observation.{k}": v for k, v in by_key(observation).items()}
        feed = {}
        for name, entry in self.inputs.items():
            dtype, shape = entry.type.removeprefix("tensor(").removesuffix(")"), (len(episode_start), *entry.shape[1:])
            value = given.get(name)
            if value is None and not name.startswith("observation"):
                value = np.full(shape, name == "action_masks")
            if value is None or np.shape(value) != shape:
                raise ValueError(
                    f"The ONNX file takes {name} of shape {shape[1:]}, which the environment does not give."
                )
            feed[name] = np.asarray(value, _DTYPES.get(dtype, dtype))
        actions, *carried = self._session.run(None, feed)
        return actions, {name.removeprefix("next_"): value for name, value in zip(self._outputs[1:], carried)}
