"""Which failures are worth another try."""

import errno

from modelyard.errors import TransientError

_LASTING = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOENT, None}


def is_transient(error: BaseException) -> bool:
    """Faults of the network, a device or the system are; wrong input, a full disk and bugs are not."""
    if isinstance(error, TransientError | ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError):
        return error.errno not in _LASTING
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("CUDA error", "NCCL"))
