class WorkbenchError(Exception):
    """The job could not run. The message names the file or setting and the cause."""


class FetchFailed(WorkbenchError):
    """The hub did not send values. That says nothing of what was being tried with them."""


class NotRunnable(WorkbenchError):
    """The layers cannot be run, which leaves a comparison undecided. The message is a clause."""


class LibraryChanged(NotRunnable):
    """A name that torch or transformers does not promise is gone, or works in another way."""

    def __init__(self, library: str, version: str, cause: Exception | str) -> None:
        said = cause if isinstance(cause, str) else summary(cause)
        super().__init__(f"the installed {library} {version} differs from the releases that are supported ({said})")


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:200]}"
