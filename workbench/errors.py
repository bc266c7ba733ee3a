class WorkbenchError(Exception):
    """The job could not run. The message names the file or setting and the cause."""
