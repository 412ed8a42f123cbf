"""The training loop, and the engines, optimizer, checkpoints and loggers under it."""
