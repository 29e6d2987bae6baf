"""Keeps a trained pipeline, and replays it: checkpoints, other libraries' files, and ONNX export."""

from vecenv.serialize._checkpoint.callbacks import SaveBestCheckpoint, SaveCheckpoints
from vecenv.serialize._checkpoint.saving import save_stable_model
from vecenv.serialize._onnx.export import export_onnx
from vecenv.serialize._play.evaluation import make_eval_env
from vecenv.serialize._play.loading import load_model, load_policy, load_vec_normalize
from vecenv.serialize._play.normalize_policy import NormalizePolicy
from vecenv.serialize._resuming.run import resumable_learn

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
