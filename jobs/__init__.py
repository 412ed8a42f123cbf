"""Running a recipe: planning it, supervising it, and driving Ray. No other package imports Ray."""
