"""Whether a model's own Python files may run. It is set in the environment, which Ray's tasks and workers inherit."""

import os
from pathlib import Path

from pipeline.core.errors import UsageError

TRUST_VARIABLE = "BATON_TRUST_REMOTE_CODE"


def trust_remote_code() -> bool:
    return os.environ.get(TRUST_VARIABLE) == "1"


def load_error(what: str, folder: Path, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(
            f"{folder} needs code of its own, which Baton runs only when asked. Read it, and then set "
            f"`trust_remote_code: true` at the top of the recipe, or for other commands {TRUST_VARIABLE}=1."
        )
    return UsageError(f"Cannot load {what} from {folder}: {error!s:.400}")
