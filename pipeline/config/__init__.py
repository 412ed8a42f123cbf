"""The schema of a recipe, and its parser. Nothing here imports torch."""
