"""The one training loop, and the engines under it."""
