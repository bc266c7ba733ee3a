"""Calling into transformers' modules, with some of their parts replaced."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.errors import NotRunnable, WorkbenchError, summary
from workbench.progress import Cancelled
from workbench.runners.runtime import is_out_of_memory


class Stop(Exception):
    """Ends a forward pass early."""


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def with_hidden(self, hidden: Tensor) -> "Arguments":
        if self.args:
            return Arguments((hidden, *self.args[1:]), self.kwargs)
        return Arguments((), self.kwargs | {"hidden_states": hidden})

    def to(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


def main_output(output: Any) -> Tensor:
    """A router's is its logits."""
    return output[0] if isinstance(output, tuple) else output


@contextmanager
def replaced(handlers: Mapping[nn.Module, Callable[[Arguments], Any]]) -> Iterator[None]:
    """Calls to these modules go to their handlers. One that raises `Stop` ends the block."""
    for module, handler in handlers.items():
        vars(module)["forward"] = lambda *args, _handler=handler, **kwargs: _handler(Arguments(args, kwargs))
    try:
        yield
    except Stop:
        pass
    except Exception as error:  # an architecture may fail in any way
        if isinstance(error, WorkbenchError | Cancelled) or is_out_of_memory(error):
            raise
        said = summary(error)
        raise NotRunnable(f"its code in transformers fails when it is run a layer at a time ({said})") from error
    finally:
        for module in handlers:
            del vars(module)["forward"]
