"""Runs a recipe: a supervisor starts the driver, and the driver starts Ray's workers."""
