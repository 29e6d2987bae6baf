"""The one way to stand before a class's method: on one of vecenv's mixins, on SB3's own class, or on the user's."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._code.modules import Owner, owner_of
from vecenv._gate.checking import CHECKING

#: It is called with the object or its class, the bound method that it stands before, and the caller's arguments.
Before = Callable[..., object]
BoundMethod = Callable[..., Any]
_OF_THE_CLASS = ("load", "_wrap_env", "__init_subclass__")
#: For each fast method on one of SB3's classes, what binds the method that follows it.
_FAST_ON_STOCK_CLASSES: dict[object, Callable[[object], BoundMethod]] = {}


class HasFastMethods:
    """A base of the mixins. Their models have the fast methods once, even if SB3's class has them too."""


def put_before(kind: Any, name: str, function: Before, is_fast: bool = False) -> None:
    """The class stays who it is, and the method keeps its name and its signature.

    While a fast path is being compared with SB3, only the mixins' functions run.
    """
    own, is_of_class = vars(kind).get(name), name in _OF_THE_CLASS
    is_mixin = is_fast and issubclass(kind, HasFastMethods)

    def following(self: Any) -> BoundMethod:
        if own is None:  # looked up each time, since a program may yet patch the base
            return _past_fast_methods(getattr(super(kind, self), name), self)
        return own.__get__(None, self) if is_of_class else own.__get__(self)

    def method(self: Any, /, *args: object, **kwargs: object) -> object:
        if not is_mixin:
            bases = self.__mro__ if is_of_class else type(self).__mro__
            if kind not in bases:  # another class has borrowed the method
                return (own or getattr(super(kind, kind), name))(self, *args, **kwargs)
            if CHECKING.get() or (is_fast and HasFastMethods in bases):
                return following(self)(*args, **kwargs)
        return function(self, following(self), *args, **kwargs)

    if is_mixin:
        method.__name__, method.__doc__ = name, function.__doc__
        if name == "load":
            vars(method)["__signature__"] = inspect.signature(vars(BaseAlgorithm)[name].__func__)
    else:
        shown = inspect.getattr_static(kind, name)
        functools.update_wrapper(method, getattr(shown, "__func__", shown))
        method.__module__ = kind.__module__
        if is_fast:
            _FAST_ON_STOCK_CLASSES[method] = following
    method.__qualname__ = f"{kind.__qualname__}.{name}"
    setattr(kind, name, classmethod(method) if is_of_class else method)


def put_fast_methods(kind: type, functions: Iterable[Before]) -> None:
    """Each stands before the method of its own name."""
    for function in functions:
        put_before(kind, function.__name__, function, is_fast=True)


def _past_fast_methods(method: BoundMethod, model: object) -> BoundMethod:
    while _FAST_ON_STOCK_CLASSES and (following := _FAST_ON_STOCK_CLASSES.get(getattr(method, "__func__", None))):
        method = following(model)
    return method


def following_method(model: object, name: str) -> BoundMethod:
    """The bound method before which the model has its fast one. If a patch has taken that one's place, the patch."""
    if isinstance(model, HasFastMethods):
        return _past_fast_methods(getattr(super(HasFastMethods, model), name), model)
    stock = next(kind for kind in type(model).__mro__ if owner_of(kind) is Owner.SB3 and name in vars(kind))
    return _past_fast_methods(vars(stock)[name].__get__(model), model)


def show_stock_signature(cls: type, name: str, *added: inspect.Parameter) -> None:
    """Show SB3's signature to `help()` and Hydra, if vecenv's mixins before the method only pass their arguments on."""
    methods = [vars(kind)[name] for kind in cls.__mro__ if name in vars(kind)]
    stock = next((each for each in methods if owner_of(each) is Owner.SB3 or each in _FAST_ON_STOCK_CLASSES), None)
    if stock is None or name in vars(cls) or inspect.unwrap(methods[0]) is inspect.unwrap(stock):
        return
    for method in methods[: methods.index(stock)]:
        if not (owner_of(method) is Owner.VECENV and method.__code__.co_flags & inspect.CO_VARARGS):
            return

    @functools.wraps(stock)
    def pass_on(self: object, *args: object, **kwargs: object) -> object:
        return getattr(super(cls, self), name)(*args, **kwargs)

    signature = inspect.signature(stock)
    parameters = sorted([*signature.parameters.values(), *added], key=lambda each: each.kind)
    vars(pass_on).update(__signature__=signature.replace(parameters=parameters), __isabstractmethod__=False)
    setattr(cls, name, pass_on)
