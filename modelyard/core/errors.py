"""The kinds of failure. The kind decides the exit code, the HTTP status and whether a retry can help."""

import errno

_PERMANENT_ERRNOS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOENT, None}


class ModelyardError(Exception):
    """The work failed, and would fail again. The message is for the user: the cause, then the fix."""

    exit_code = 1


class InputError(ModelyardError):
    """The user's input was wrong. The message names the file, the place and the fix."""

    exit_code = 2


class NotFoundError(InputError):
    """The input names something that does not exist."""


class ConflictError(InputError):
    """The request is well formed, but the current state does not allow it."""


class DamagedError(ModelyardError):
    """A stored file has been corrupted or changed since it was written."""


class TransientError(ModelyardError):
    """An error that may not recur, such as a dropped connection or a killed worker. Worth another try."""


class CancelledError(ModelyardError):
    """Someone asked for the work to stop."""


def is_transient(error: BaseException) -> bool:
    """Whether a retry can help. It can after a network or GPU failure, but not with bad input or a full disk."""
    if isinstance(error, TransientError | ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT_ERRNOS
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("CUDA error", "NCCL"))
