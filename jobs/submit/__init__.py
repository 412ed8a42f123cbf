"""Submitting a recipe to a cluster, as a Ray job."""
