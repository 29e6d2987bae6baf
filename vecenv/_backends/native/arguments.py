"""Arguments that an engine cannot honour are refused by name."""

from collections.abc import Container, Mapping
from typing import Any

from vecenv._errors import warn


def with_full_batch(engine: str, options: Mapping[str, Any], n_envs: int) -> dict[str, Any]:
    """Return the options without `batch_size`."""
    if options.get("batch_size", 0) not in (0, n_envs):
        problem = f"batch_size={options['batch_size']} cannot be honoured, since SB3 steps all environments at once."
        if engine == "ale":
            raise ValueError(f"{problem} Drop it.")
        warn(f"{problem} The pool has a batch of {n_envs}.")
    return {name: value for name, value in options.items() if name != "batch_size"}


def refuse_unknown(
    engine: str,
    argument: str,
    given: Mapping[str, object],
    known: Container[str],
    elsewhere: Mapping[str, str] | None = None,
) -> None:
    """:param elsewhere: for a name that has a counterpart among the other arguments, what to use."""
    for name in given:
        if name not in known:
            instead = (elsewhere or {}).get(name, '"auto"')
            raise ValueError(f'vec_env_cls="{engine}" has no counterpart of {argument}["{name}"]. Use {instead}.')
