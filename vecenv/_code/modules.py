"""Whose code a module is: the user's, vecenv's, or a library's."""

import enum
import functools
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from vecenv._code.distributions import modules_installed_with


class Owner(enum.Enum):
    #: The script, and the modules of its project.
    USER = enum.auto()
    VECENV = enum.auto()
    #: Stable-Baselines3 and sb3-contrib.
    SB3 = enum.auto()
    #: A library whose objects keep all their state themselves, and which vecenv is tested with.
    KNOWN_LIBRARY = enum.auto()
    PYTHON = enum.auto()
    #: Any other installed package.
    OTHER_LIBRARY = enum.auto()


#: These packages have that owner even where they are installed from a checkout.
_OWNERS = {"vecenv": Owner.VECENV, "stable_baselines3": Owner.SB3, "sb3_contrib": Owner.SB3} | dict.fromkeys(
    ["ale_py", "cv2", "gymnasium", "mujoco", "numpy", "pandas", "rl_zoo3", "scipy", "torch", "typing_extensions"],
    Owner.KNOWN_LIBRARY,
)
#: Libraries of wrappers and callbacks. Any other package that defines a run's environment or callback is the user's.
_NEVER_CLAIMED = frozenset(
    [
        "aim",
        "clearml",
        "comet_ml",
        "dvclive",
        "envpool",
        "gym",
        "huggingface_sb3",
        "imitation",
        "mlflow",
        "neptune",
        "optuna",
        "pettingzoo",
        "ray",
        "sbx",
        "shimmy",
        "supersuit",
        "swanlab",
        "wandb",
    ]
)
_claimed: set[str] = set()
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def module_of(value: object) -> str:
    """Of a class or a function. Some classes of native code have none."""
    module = getattr(value, "__module__", "")
    return module if isinstance(module, str) else ""


@functools.cache
def is_own_file(file: str) -> bool:
    path = PurePath(file)
    if "site-packages" in path.parts or any(map(path.is_relative_to, _LIBRARY_FOLDERS)):
        return False
    return not modules_installed_with(file)


def owner_of(code: object) -> Owner:
    """:param code: a module's name, a class or a function. A decorator's wrapper is the decorator's code."""
    if type(code) is FunctionType:
        code = code.__globals__.get("__name__")
    name = code if isinstance(code, str) else module_of(code)
    if owner := _OWNERS.get(package := package_of(name)):
        return owner
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    # A notebook gives the script no file.
    if name == "__main__" or _is_own_source(package, file):
        return Owner.USER
    return Owner.PYTHON if package in sys.stdlib_module_names else Owner.OTHER_LIBRARY


def is_own(code: object) -> bool:
    """Whether it is the user's. The argument is that of `owner_of`."""
    return owner_of(code) is Owner.USER


def claim(kind: type) -> bool:
    """Count the distributions that define this class and its bases as the user's. Return whether any is new."""
    known = len(_claimed)
    for base in kind.__mro__:
        package = package_of(module_of(base))
        if owner_of(base) is Owner.OTHER_LIBRARY and package not in _NEVER_CLAIMED:
            _claimed.add(package)
            file = getattr(sys.modules.get(module_of(base)), "__file__", None)
            _claimed.update(modules_installed_with(file) if file else ())
    return len(_claimed) > known


def is_own_spec(spec: ModuleSpec) -> bool:
    """Whether the module will be the user's, once it is imported."""
    package = package_of(spec.name)
    return package not in _OWNERS and _is_own_source(package, spec.origin)


def _is_own_source(package: str, file: object) -> bool:
    return isinstance(file, str) and file.endswith(".py") and (package in _claimed or is_own_file(file))


def is_loaded_by_path(module: ModuleType) -> bool:
    """Whether it is the user's own, and was not imported, so that only a variable leads to it."""
    name, file = vars(module).get("__name__", ""), vars(module).get("__file__")
    is_users = is_own_file(file) if isinstance(file, str) else vars(module).get("__spec__") is None
    return is_users and sys.modules.get(name) is not module


def own_modules() -> dict[str, ModuleType]:
    """Those that are imported now, by name."""
    names = sorted(filter(is_own, list(sys.modules)))
    return {name: sys.modules[name] for name in names if vars(sys.modules[name]).get("__name__") == name}


def loaded_classes(*names: str) -> tuple[Any, ...]:
    """Return the classes with these dotted names, less those of libraries that have not been imported."""
    found = (vars(sys.modules[m]).get(n) for m, _, n in (name.rpartition(".") for name in names) if sys.modules.get(m))
    return tuple(kind for kind in found if isinstance(kind, type))


def is_instance(value: object, *names: str) -> bool:
    """Of one of the classes with these dotted names. It imports nothing."""
    return _derives_from(type(value), names)  # type: ignore[arg-type]


@functools.lru_cache(4096)
def _derives_from(kind: type, names: tuple[str, ...]) -> bool:
    """The answer can be kept, since a class's bases were imported before it."""
    return issubclass(kind, loaded_classes(*names))


def unwrapped_config(value: object) -> object:
    """Hydra's configuration as the dict that it stands for, and anything else as it is."""
    if is_instance(value, "omegaconf.DictConfig"):
        return sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
    return value
