"""The decoder and its sampling rules."""
