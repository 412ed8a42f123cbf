"""Failures that Baton can explain. The command line prints their message, with no traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

OUT_OF_MEMORY_ADVICE = (
    "Lower `resources.micro_batch`, or set `resources.activation_checkpointing: true`, "
    "`resources.zero: 3` or `resources.offload_optimizer: true`. The run resumes from its last checkpoint."
)


class BatonError(Exception):
    """The work failed, and trying it again unchanged will not help."""

    exit_status = 1


class UsageError(BatonError):
    """A bad recipe, bad data or a bad command."""

    exit_status = 2


class Outage(UsageError):
    """Data could not be reached for so long that retrying was given up. A later run may succeed."""

    exit_status = 1


class StoreUnavailable(BatonError):
    """The store did not answer for so long that retrying was given up."""


class GateFailed(BatonError):
    """A stage's result fell short of what the recipe requires."""

    exit_status = 3


class Damaged(BatonError):
    """Something in the store is not what was committed."""


class Stopped(BatonError):
    """A stop was asked for, and the work so far is saved."""


@contextmanager
def explain_os_errors() -> Iterator[None]:
    """Turn the disk's refusals into errors that say what to do."""
    try:
        yield
    except OSError as error:
        where = f" at {error.filename}" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BatonError(
                f"The disk is full{where} ({error.strerror}). What was committed is whole. "
                "Free some space, as `baton gc` does, and run the same command to resume."
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS):
            raise BatonError(f"{error.strerror}{where}. Change its permissions, or choose another place.") from None
        raise


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean `{nearest[0]}`?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
