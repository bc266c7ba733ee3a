"""Reaches a running server, and chooses the engine whose loader it is held against."""

from dataclasses import replace

from workbench.engines import DEFAULT_ENGINE, ENGINES
from workbench.engines.server import Server
from workbench.errors import WorkbenchError
from workbench.options import Options


def connect(url: str, model: str, options: Options) -> tuple[Server, Options]:
    """The options come back with the server's engine first, since the first one's weights are run.

    A server takes nearly all of its card's memory, so beside one the emulation runs on the CPU unless told otherwise.
    """
    import torch

    server = Server(url, model)
    if options.device in (None, "auto") and torch.cuda.is_available() and server.is_local:
        options = replace(options, device="cpu")
    options = _with_its_engine(server, options)
    options.engines[0].read_server(server)
    return server, options


def _with_its_engine(server: Server, options: Options) -> Options:
    left_open = options.engine_choices == ["auto"] and options.launch is None
    if (own := ENGINES.get(server.engine)) is None:  # such as a gateway, so only the user can say
        server.engine = "" if left_open else options.engines[0].name
        return options
    if left_open and own is not DEFAULT_ENGINE:
        options = replace(options, engine=server.engine)
    runs = f"The server at {server.url} runs {own.package.title}"
    try:
        first, *_ = engines = options.engines
    except WorkbenchError as error:
        raise WorkbenchError(f"{runs}. {error}") from None
    if not isinstance(first, own):
        how = "put it first" if any(isinstance(engine, own) for engine in engines) else "give its own, or neither"
        raise WorkbenchError(f"{runs}, but --engine or --launch asks for {first.title}: {how}.")
    return options
