"""Keeps a trained pipeline, and replays it: checkpoints, other libraries' files, and ONNX export."""

from vecenv.serialize._callbacks import SaveBestCheckpoint, SaveCheckpoints
from vecenv.serialize._loading import load_model, load_policy, load_vec_normalize, make_eval_env
from vecenv.serialize._normalize_policy import NormalizePolicy
from vecenv.serialize._onnx import export_onnx
from vecenv.serialize._resuming.run import resumable_learn
from vecenv.serialize._saving import save_stable_model

__all__ = [
    "NormalizePolicy",
    "SaveBestCheckpoint",
    "SaveCheckpoints",
    "export_onnx",
    "load_model",
    "load_policy",
    "load_vec_normalize",
    "make_eval_env",
    "resumable_learn",
    "save_stable_model",
]
