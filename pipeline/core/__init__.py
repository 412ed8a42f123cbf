"""Errors, keyed randomness, process groups, file systems and hardware."""
