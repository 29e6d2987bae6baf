"""All of a run that lies outside the model's archive and its replay buffer, as it is between two rollouts."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import logger
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from vecenv._backends.backend import Backend, scheduler_of
from vecenv._engine import journal
from vecenv._engine.protocol import Call
from vecenv.serialize._resuming.attributes import capture, restore
from vecenv.serialize._resuming.settings import IRRELEVANT, arguments_of
from vecenv.wrappers._layer import chain
from vecenv.wrappers._vec_frame_stack import VecFrameStack, expose_stacks

Progress = dict[str, Any]
_OF_THIS_PROCESS = ("start_time", "_num_timesteps_at_start", "_custom_logger", "metadata", "render_mode")
_NOISE = ("exploration_mat", "exploration_matrices")


def each_env(venv: Any, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
    """Call one of the journal's functions beside each environment. The result is empty where that cannot be done."""
    backend = chain(venv)[0]
    extra = [(each,) for each in arguments] if arguments is not None else [()] * venv.num_envs
    if isinstance(backend, Backend):
        scheduler, name = scheduler_of(backend, "resumable_learn"), "the keeping of its episode"
        if arguments is None:  # a replacement keeps a journal for as long as its predecessor would have
            key = "journal" if function in (journal.start, journal.stop) else None
            return scheduler.call(scheduler.everyone, Call(name, function), key)
        return [scheduler.call([index], Call(name, function, args))[0] for index, args in enumerate(extra)]
    if isinstance(backend, sb3.DummyVecEnv):
        return [function(env, *args) for env, args in zip(backend.envs, extra)]
    return []


def callbacks_in(callback: BaseCallback | None) -> list[BaseCallback]:
    """Return `callback` and every callback nested in it."""
    if callback is None:
        return []
    children: list[Any] = callback.callbacks if isinstance(callback, CallbackList) else []
    children = [*children, *(vars(callback).get(name) for name in ("callback", "callback_on_new_best"))]
    return [callback, *(each for child in children if isinstance(child, BaseCallback) for each in callbacks_in(child))]


def evaluation_envs(model: Any, callbacks: list[BaseCallback]) -> list[sb3.VecEnv]:
    found = (vars(callback).get("eval_env") for callback in callbacks)
    return [venv for venv in found if isinstance(venv, sb3.VecEnv) and chain(venv)[0] is not chain(model.env)[0]]


def _distribution(model: Any) -> Any:
    return getattr(getattr(model, "actor", model.policy), "action_dist", None)


def _log_files(model: Any) -> list[Any]:
    """The open text files of SB3's logger and of `VecMonitor`."""
    formats = getattr(vars(model).get("_logger"), "output_formats", [])
    own: list[Any] = [each for each in formats if isinstance(each, logger.CSVOutputFormat | logger.JSONOutputFormat)]
    own += [each for each in formats if isinstance(each, logger.HumanOutputFormat) and each.own_file]
    writers = (vars(layer).get("results_writer") for layer in chain(model.env))
    return [*(each.file for each in own), *(writer.file_handler for writer in writers if writer)]


def capture_progress(model: Any, callbacks: list[BaseCallback]) -> Progress:
    in_archive = [name.partition(".")[0] for names in model._get_torch_save_params() for name in names]
    aliases = [name for name in model._excluded_save_params() if isinstance(vars(model).get(name), torch.nn.Module)]
    skipped = {*aliases, *in_archive, *IRRELEVANT, *_OF_THIS_PROCESS}
    return {
        "model": capture(model, skipped),
        "layers": [capture(layer, ("class_attributes", *_OF_THIS_PROCESS)) for layer in chain(model.env)[1:]],
        "callbacks": [
            (type(each).__name__, capture(each, {"locals", "globals", *arguments_of(each)})) for each in callbacks
        ],
        "episodes": [each_env(venv, journal.read) for venv in (model.env, *evaluation_envs(model, callbacks))],
        "noise": {k: v for k, v in capture(_distribution(model)).items() if k in _NOISE} if model.use_sde else {},
        "logs": {str(file.name): journal.read_log(file) for file in _log_files(model)},
        "logger": capture(model.logger, ("dir", "level", "output_formats")),
        "columns": [getattr(each, "keys", None) for each in model.logger.output_formats],
        "generators": {
            "random": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            "actions": model.action_space.np_random.bit_generator.state,
        },
    }


def restore_state(model: Any, progress: Progress) -> None:
    """The model's attributes, the layers and the logs."""
    restore(model, progress["model"])
    for layer, state in zip(chain(model.env)[1:], progress["layers"]):
        restore(layer, state)
        if isinstance(layer, VecFrameStack):
            expose_stacks(layer)
    each_env(model.env, journal.restore_logs, progress["episodes"][0])
    for file in _log_files(model):
        if str(file.name) in progress["logs"]:
            journal.restore_log(file, progress["logs"][str(file.name)])


def restore_episodes(model: Any, callbacks: list[BaseCallback], progress: Progress) -> bool:
    """Return whether every training environment is back where it was."""
    for venv, records in zip(evaluation_envs(model, callbacks), progress["episodes"][1:]):
        if len(records) == venv.num_envs and any(each_env(venv, journal.replay, records)):
            chain(venv)[0]._reset_seeds()
    records = progress["episodes"][0]
    replayed = each_env(model.env, journal.replay, records)
    return len(replayed) == model.n_envs and all(replayed)


def restore_training(model: Any, callbacks: list[BaseCallback], progress: Progress) -> None:
    """What only matters if the run goes on. The generators come last."""
    saved = list(progress["callbacks"])
    for callback in callbacks:
        names = [name for name, _ in saved]
        if type(callback).__name__ in names:
            restore(callback, saved.pop(names.index(type(callback).__name__))[1])
    if progress["noise"]:
        vars(_distribution(model)).update(progress["noise"])
    restore(model.logger, progress["logger"])
    for output, keys in zip(model.logger.output_formats, progress["columns"]):
        if isinstance(output, logger.CSVOutputFormat) and str(output.file.name) in progress["logs"] and keys:
            output.keys = keys
    generators = progress["generators"]
    random.setstate(generators["random"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["torch"])
    if torch.cuda.is_available():
        torch.cuda.set_rng_state_all(generators["cuda"][: torch.cuda.device_count()])
    model.action_space.np_random.bit_generator.state = generators["actions"]
