"""Distinguishing URLs from local paths."""


def is_remote(location: str) -> bool:
    return "://" in location


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))
