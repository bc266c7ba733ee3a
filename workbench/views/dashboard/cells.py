"""Stops a dashboard's work once every cell that made or showed it has been run again.

The count of a widget's views would not do: a page that is reloaded never takes its own views off.
"""

from weakref import WeakKeyDictionary

from IPython.core.getipython import get_ipython

from workbench.views.dashboard.worker import Worker

_RUNS: WeakKeyDictionary[Worker, dict[str, str]] = WeakKeyDictionary()  # by cell, the run that made or showed it


def keep_for_this_cell(worker: Worker) -> None:
    if running := _running():
        _RUNS.setdefault(worker, {}).update([running])
        get_ipython().events.register("post_run_cell", stop_replaced)  # IPython registers a function only once


def stop_replaced(_: object = None) -> None:
    """Not as a cell starts, since it may show the same dashboard again."""
    if (running := _running()) is None:
        return
    cell, run = running
    for worker, runs in list(_RUNS.items()):
        if runs.get(cell, run) != run:
            del runs[cell]
            if not runs:
                worker.cancel()


def _running() -> tuple[str, str] | None:
    """The ids of the cell and of this run of it. None outside a notebook, and in a widget's callback."""
    shell = get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    cell = request.get("metadata", {}).get("cellId")
    return (cell, request["header"]["msg_id"]) if cell else None
