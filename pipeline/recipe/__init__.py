"""Recipes: their YAML, their schema, and what is wrong with them."""
