"""Planning a recipe: what would run, what is cached, and whether it can work. Nothing here imports torch or Ray."""
