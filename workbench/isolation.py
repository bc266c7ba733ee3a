"""The boundary between a caller's settings of torch and ours. It does not import torch, as a header audit must not."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar

Given = ParamSpec("Given")
Made = TypeVar("Made")
Side = Callable[[], AbstractContextManager[None]]
_END = object()


def isolated(function: Callable[Given, Made]) -> Callable[Given, Made]:
    """It runs under our settings, as does an iterator that it returns.

    Functions and iterators that it is given are the caller's code, and run under the caller's settings.
    """

    @wraps(function)
    def call(*args: Given.args, **kwargs: Given.kwargs) -> Made:
        if "torch" not in sys.modules:  # then nobody has set anything
            return function(*args, **kwargs)
        from workbench.torch_state import Settings, ieee_float32

        callers = Settings.current()

        @contextmanager
        def ours() -> Iterator[None]:
            nonlocal callers
            callers = Settings.current()
            with Settings().applied():
                yield

        theirs = partial(_within, lambda: callers.applied())
        with ieee_float32():
            return _within(ours, function)(*map(theirs, args), **{name: theirs(one) for name, one in kwargs.items()})

    return call


def _within(side: Side, value: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with side():
            return _within(side, value(*args, **kwargs))

    if isinstance(value, Iterator):
        return _pulled(side, value)
    return call if isinstance(value, FunctionType | MethodType | partial) else value


def _pulled(side: Side, items: Iterator[Made]) -> Iterator[Any]:
    while True:
        with side():
            item = next(items, _END)
        if item is _END:
            return
        yield item
