"""Pickles name a class by its private module. This finds the classes of earlier releases where they are now."""

import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_BACKENDS = ("auto", "backend", "dummy_vec_env", "gymnasium_vector_env", "make_vec_env", "native", "ray_vec_env")
_HOOKS = ("callbacks", "count_frames", "episode", "vec_episode_hooks", "video")
#: Modules and packages, as paths below `vecenv`. The first that matches counts.
_MODULES = {
    **{f"_{name}": f"_backends.{name}" for name in (*_BACKENDS, "subproc_vec_env")},
    **{f"wrappers._{name}": f"wrappers._hooks.{name}" for name in _HOOKS},
    **{f"serialize._{name}": f"serialize._checkpoint.{name}" for name in ("callbacks", "pipeline", "saving", "spaces")},
    "_recipe": "_engine.recipe",
    "rollout._training": "_algorithms",
    "serialize._layer_kinds": "serialize._checkpoint.layers",
    "serialize._lean.cache": "_policies.gate",
    "serialize._lean": "_policies",
    "serialize._loading": "serialize",
    "serialize._normalize_policy": "serialize._play.normalize_policy",
}
# Both were pickled empty, and a model drops them as it is unpickled.
_CLASSES = {"LeanCache": ("_policies.gate", "Gate"), "LeanUpdate": ("_policies.gate", "Gate")}


def _new_path(name: str) -> str | None:
    for old, new in _MODULES.items():
        if f"{name}.".startswith(f"vecenv.{old}."):
            return new + name.removeprefix(f"vecenv.{old}")
    return None


class MovedModules(MetaPathFinder, Loader):
    """Makes, for an old module, an empty one that passes every lookup on."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if _new_path(fullname) else None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> object:
            if name.startswith("__"):
                raise AttributeError(name)
            path, name = _CLASSES.get(name, (_new_path(module.__name__), name))
            return getattr(importlib.import_module(f"vecenv.{path}"), name)

        vars(module)["__getattr__"] = find
