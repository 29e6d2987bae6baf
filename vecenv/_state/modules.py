"""Which modules are the user's own code, and which are installed libraries."""

import functools
import site
import sys
import sysconfig
from pathlib import PurePath
from types import ModuleType

#: These are libraries even where they are installed from a checkout.
WELL_KNOWN = frozenset(
    {"ale_py", "cv2", "gymnasium", "mujoco", "numpy", "pandas", "rl_zoo3", "sb3_contrib", "scipy", "stable_baselines3"}
    | {"torch", "vecenv"}
)
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def module_of(kind: object) -> str:
    """Of a class or a function. Some classes of native code have none."""
    module = getattr(kind, "__module__", "")
    return module if isinstance(module, str) else ""


@functools.cache
def is_own_file(file: str) -> bool:
    path = PurePath(file)
    return "site-packages" not in path.parts and not any(map(path.is_relative_to, _LIBRARY_FOLDERS))


def is_own_module(name: str | None) -> bool:
    """The script counts as the user's, even where a notebook gives it no file."""
    if name == "__main__":
        return True
    module = sys.modules.get(name or "")
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and file.endswith(".py") and package_of(name) not in WELL_KNOWN and is_own_file(file)


def is_loaded_by_path(module: ModuleType) -> bool:
    """Whether it is the user's own, and was not imported, so that only a variable leads to it."""
    name, file = vars(module).get("__name__", ""), vars(module).get("__file__")
    is_own = is_own_file(file) if isinstance(file, str) else vars(module).get("__spec__") is None
    return is_own and sys.modules.get(name) is not module


def own_modules() -> dict[str, ModuleType]:
    """Those that are imported now, by name."""
    names = sorted(filter(is_own_module, list(sys.modules)))
    return {name: sys.modules[name] for name in names if vars(sys.modules[name]).get("__name__") == name}


def loaded_classes(*names: str) -> tuple[type, ...]:
    """Return the classes with these dotted names, less those of libraries that have not been imported."""
    found = (vars(sys.modules[m]).get(n) for m, _, n in (name.rpartition(".") for name in names) if sys.modules.get(m))
    return tuple(kind for kind in found if isinstance(kind, type))
