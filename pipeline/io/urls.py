"""Distinguishing URLs from local paths, and redacting their credentials."""

import re
from urllib.parse import urlsplit


def is_remote(location: str) -> bool:
    return "://" in location


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def redact_url(location: str) -> str:
    """Strip any password from a URL, and from a web URL also the query, which may hold a signature."""
    if not is_web(location.lower()):
        return re.sub(r"(?<=://)[^/:@]*:.*@", "", location, count=1)
    url = urlsplit(location)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
