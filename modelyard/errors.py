"""The kinds of failure. The kind decides the exit code, the HTTP status and whether a retry can help."""


class ModelyardError(Exception):
    """The work failed, and would fail again. The message is for the user: the cause, then the mend."""

    exit_code = 1


class InputError(ModelyardError):
    """The user's input was wrong. The message names the file, the place and the mend."""

    exit_code = 2


class NotFoundError(InputError):
    """The input names something that does not exist."""


class ConflictError(InputError):
    """The request is well formed, but the current state does not allow it."""


class DamagedError(ModelyardError):
    """A stored file is not what was written."""


class TransientError(ModelyardError):
    """A passing fault, such as a dropped connection or a killed worker. Worth another try."""


class CancelledError(ModelyardError):
    """Someone asked for the work to stop."""
