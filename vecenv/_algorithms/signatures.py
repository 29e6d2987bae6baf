"""Gives vecenv's algorithms the signatures of SB3's, which `help()`, Hydra and jsonargparse read."""

import functools
import inspect

from vecenv._gate.stock import is_library_code


def show_stock_signature(cls: type, name: str, *added: inspect.Parameter) -> None:
    """Show SB3's signature for the method `name`, if vecenv's mixins before it only pass their arguments on."""
    methods = [vars(kind)[name] for kind in cls.__mro__ if name in vars(kind)]
    stock = next(filter(is_library_code, methods), None)
    if stock is None or name in vars(cls) or inspect.unwrap(methods[0]) is stock:
        return
    for method in methods[: methods.index(stock)]:
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if not (home.startswith("vecenv.") and method.__code__.co_flags & inspect.CO_VARARGS):
            return

    @functools.wraps(stock)
    def pass_on(self: object, *args: object, **kwargs: object) -> object:
        return getattr(super(cls, self), name)(*args, **kwargs)

    signature = inspect.signature(stock)
    parameters = sorted([*signature.parameters.values(), *added], key=lambda each: each.kind)
    vars(pass_on)["__signature__"] = signature.replace(parameters=parameters)
    setattr(cls, name, pass_on)
