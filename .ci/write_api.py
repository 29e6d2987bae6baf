"""Writes docs/api.md from the signatures and docstrings of the public names."""

import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/api.md"
PACKAGES = {
    "vecenv": "Backends, layers and algorithms",
    "vecenv.wrappers": "Layers and hooks",
    "vecenv.serialize": "Saving, loading and resuming",
    "vecenv.rollout": "Asynchronous and distributed training",
    "vecenv.contrib": "sb3-contrib's algorithms",
}
START = """# API reference

These are all the public names, and everything else is private. A program that follows this manual keeps working from
release to release. `CHANGELOG.md` lists each exception, with its upgrade step. For the commands, see `vecenv --help`.
This page is written from the source by `.ci/write_api.py`."""


def is_ours(value: object) -> bool:
    return getattr(value, "__module__", "").startswith("vecenv")


def signature_of(name: str, function: object) -> str:
    found = inspect.signature(function)  # type: ignore[arg-type]
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    words = str(found.replace(parameters=parameters, return_annotation=found.empty))
    return name + re.sub(r"<(?:class '|function )[\w.]*?(\w+)(?:'| at \w+)>", r"\1", words)


def prose(docstring: str | None) -> list[str]:
    """Paragraphs, and then a list of the fields such as `:param name:`."""
    text, *fields = re.split(r"^:(?=param|return|raises)", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    items = [re.sub(r"^param (\S+):", r"`\1`:", " ".join(each.split())) for each in fields]
    items = [re.sub(r"^raises (\w+):", r"Raises `\1`", re.sub("^return:", "Returns", each)) for each in items]
    listed = "\n".join(textwrap.fill(f"- {each}", 120, subsequent_indent="  ") for each in items)
    return [each for each in (text.strip(), listed) if each]


def entry_of(name: str, value: object) -> list[str]:
    bases = [kind for kind in getattr(value, "__mro__", ()) if is_ours(kind)]
    is_algorithm = hasattr(value, "learn") or name.endswith("Mixin")
    parts = [f"### {name}"]
    if not bases or not (is_algorithm or issubclass(bases[0], Exception)):
        parts.append(f"```text\n{textwrap.fill(signature_of(name, value), 110, subsequent_indent='    ')}\n```")
    parts += prose(value.__doc__)
    members = {key: each for kind in bases[::-1] for key, each in vars(kind).items() if not key.startswith("_")}
    rows = []
    for key, member in members.items() if not is_algorithm else ():
        function = member.fget if isinstance(member, property) else getattr(value, key)
        if inspect.isroutine(function) and function.__doc__ and is_ours(function):
            call = key if isinstance(member, property) else signature_of(key, function)
            rows.append(f"| `{call}` | {' '.join(prose(function.__doc__)[0].split())} |")
    return parts + ["\n".join(["| Member | |", "|---|---|", *rows])] * bool(rows)


def page() -> str:
    parts, described = [START], set()
    for package, title in PACKAGES.items():
        module = importlib.import_module(package)
        values = {name: getattr(module, name) for name in sorted(module.__all__)}
        parts.append(f"## {title}: `{package}`")
        others = {
            "Described above": [name for name in values if name in described],
            "The library's own, unchanged": [
                name for name in values if not is_ours(values[name]) and name not in described
            ],
        }
        parts += [textwrap.fill(f"{label}: `{'`, `'.join(names)}`.", 120) for label, names in others.items() if names]
        for name in (name for name in values if is_ours(values[name]) and name not in described):
            parts += entry_of(name, values[name])
        described |= values.keys()
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), "utf-8")
