"""Distinguishing URLs from local paths."""

from pipeline.core.secrets import redact_url as redact_url


def is_remote(location: str) -> bool:
    return "://" in location


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))
