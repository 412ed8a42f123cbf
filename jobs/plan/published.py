"""Reducing a recipe's paths and URLs to base names, so that it can be published."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from pipeline.core.errors import BatonError
from pipeline.core.secrets import redact_url
from pipeline.models.card import is_private_location
from pipeline.store.names import FUNCTION
from pipeline.store.uploads import LISTING, uploaded_data

_JUDGE_URL = "http://localhost:8000/v1"


@dataclass
class LocalNames:
    """Names each location relative to the recipe's folder. Different ones never get the same name."""

    _base_names: dict[str, str] = field(default_factory=dict)  # By location, in the order in which they were met.

    def top_level(self, keys: dict[str, Any]) -> dict[str, Any]:
        """A judge's URL must stay a URL."""
        reduced = self.reduced({key: value for key, value in keys.items() if key != "judges"})
        if "judges" in keys:
            reduced["judges"] = {name: judge | {"url": _JUDGE_URL} for name, judge in keys["judges"].items()}
        return reduced

    def reduced(self, value: Any) -> Any:
        """Copy a part of a recipe, with its locations renamed."""
        if isinstance(value, dict):
            return {self.reduced(key): self.reduced(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.reduced(item) for item in value]
        if not is_private_location(value):
            return value
        function = FUNCTION.fullmatch(value)
        return f"{self._name(function[1])}:{function[2]}" if function else self._name(value)

    def _name(self, location: str) -> str:
        base_name = self._base_names.setdefault(location, _base_name(location))
        namesakes = [other for other, name in self._base_names.items() if name == base_name]
        number = namesakes.index(location) + 1
        return f"./{base_name}" if number == 1 else f"./{number}/{base_name}"


def _base_name(location: str) -> str:
    """A glob keeps the folder in which it searches, and an upload of one file has that file's name."""
    if location.endswith(LISTING):
        with suppress(BatonError):
            files = uploaded_data(location)
            if len(files) == 1:
                return PurePosixPath(files[0].location).name
        return "data"
    parts = PurePosixPath(redact_url(location)).parts[1:]
    patterns = [index for index, part in enumerate(parts) if "*" in part]
    if patterns:
        return "/".join(parts[max(patterns[0] - 1, 0) :])
    return parts[-1] if parts else "data"
