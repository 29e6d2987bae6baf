"""Finds the model, the statistics and the settings in a folder that another library wrote."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path

from vecenv.serialize._folder import MANIFEST, MODEL, read_manifest

_NUMBERED = re.compile(r"(.*)_(\d+)_steps\.zip")
_STATISTICS = re.compile(r"(.*vec_?normalize.*|normalize|obs_rms)\.pkl", re.IGNORECASE)
_NUMBERED_STATISTICS = re.compile(r".*_vecnormalize_\d+_steps\.pkl")
_USUAL_STEMS = ("model", "best_model", "final_model")


def resolve(path: Path) -> Path:
    """Return the file or folder meant. As in SB3, a model's ".zip" may be left out."""
    if path.exists() or (path.name == MODEL and (path.parent / MANIFEST).exists()):
        return path
    if (zipped := Path(f"{path}.zip")).exists():
        return zipped
    raise FileNotFoundError(f"{path} does not exist.")


def checkpoint_folder(path: Path) -> Path | None:
    """Return the vecenv checkpoint that `path` is, or is a file of."""
    folder = path.parent if path.name in (MODEL, MANIFEST) and not path.is_dir() else path
    return folder if (folder / MANIFEST).exists() else None


def is_statistics(path: Path) -> bool:
    """Whether the file is named as statistics are."""
    return bool(_STATISTICS.fullmatch(path.name))


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def _the_one(paths: list[Path], what: str, folder: Path, remedy: str) -> Path | None:
    if len(paths) > 1:
        names = ", ".join(str(path.relative_to(folder)) for path in paths)
        raise ValueError(f"{folder} is ambiguous: it holds {len(paths)} {what} ({names}). {remedy}")
    return paths[0] if paths else None


def _is_model(path: Path) -> bool:
    if path.stem in _USUAL_STEMS or _NUMBERED.fullmatch(path.name) or path.with_suffix("").is_dir():
        return True
    if path.suffix == ".zip":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return "data" in archive.namelist()
        return True
    with open(path, "rb") as file:
        return bool(re.search(rb"policy_kwargs|stable_baselines\.[\w.]*policies|NumpyArrayWrapper", file.read(2**16)))


def find_model(path: Path) -> Path:
    """Return the model file that `path` is or holds."""
    if not path.is_dir():
        if is_statistics(path) and path.name.endswith(".pkl"):
            raise ValueError(f"{path} holds statistics, not a model. Pass its folder, or the model's file.")
        return path
    files = [file for file in _files(path) if file.suffix in (".zip", ".pkl") and not is_statistics(file)]
    files = [file for file in files if not re.search("ret_rms|replay_buffer", file.name)]
    model = _the_one(
        [file for file in files if _is_model(file)] or files, "models", path, "Pass the file that you mean."
    )
    if model is None:
        inside = sorted(sub.name for sub in path.iterdir() if (sub / MANIFEST).exists())
        hint = f" Pass one of the checkpoints in it: {', '.join(inside)}." if inside else ""
        raise FileNotFoundError(f"{path} holds no model: no {MANIFEST}, and no .zip or .pkl of a model.{hint}")
    return model


def side_folders(folder: Path, model: Path | None) -> list[Path]:
    """Return where the files that go with `model` may be: beside it, or in the zoos' folder `ENV/`."""
    if model and (own := folder / model.stem).is_dir():
        return [folder, own]
    if model and model.stem not in _USUAL_STEMS and not _NUMBERED.fullmatch(model.name):
        return [folder]  # any `ENV/` here is another agent's

    def is_zoo_folder(sub: Path) -> bool:
        return (sub / "config.yml").exists() or any(Path(f"{sub}{suffix}").exists() for suffix in (".zip", ".pkl"))

    return [folder, *sorted(sub for sub in folder.iterdir() if sub.is_dir() and is_zoo_folder(sub))]


def find_config(folder: Path, model: Path | None) -> Path | None:
    """Return rl-zoo3's `config.yml`."""
    configs = [side / "config.yml" for side in side_folders(folder, model)[1:] if (side / "config.yml").exists()]
    if not configs and (folder / "config.yml").exists() and (folder / "args.yml").exists():
        return folder / "config.yml"  # the zoo's layout on the Hugging Face Hub
    return _the_one(configs, "settings files", folder, "Move the model and its own folder to a folder of their own.")


def find_statistics(folder: Path, model: Path | None, notes: list[str]) -> Path | None:
    """Return the statistics that go with `model`, or with the folder if no model is named."""
    files = [file for side in side_folders(folder, model) for file in _files(side) if is_statistics(file)]
    if model and (folder / MANIFEST).exists():
        files = [file for file in files if file.parent != folder or file.name not in read_manifest(folder)["files"]]
    numbered = [file for file in files if _NUMBERED_STATISTICS.fullmatch(file.name)]
    if model is None:
        return _the_one(files, "statistics files", folder, "Pass the file that you mean.")
    files = [file for file in files if file not in numbered]
    if step := _NUMBERED.fullmatch(model.name):
        own = folder / f"{step[1]}_vecnormalize_{step[2]}_steps.pkl"
        if own in numbered:
            return own
        if any(file.name.startswith(f"{step[1]}_vecnormalize_") for file in numbered):
            raise FileNotFoundError(
                f"{own} is missing, and the statistics of another step would be wrong for {model.name}."
            )
        if len(files) == 1:
            notes.append(f"{model.name} has no statistics of its own step, so it gets those in {files[0].name}.")
    elif numbered and not files:
        raise ValueError(
            f"{model} has no statistics of its own; {', '.join(file.name for file in numbered)} belong to "
            "numbered models. Pass one of those models, or name the file with statistics=..."
        )
    return _the_one(files, "statistics files", folder, "Name the one that you mean with statistics=...")
