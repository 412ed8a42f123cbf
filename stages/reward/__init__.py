"""A reward model, from ranked responses."""
