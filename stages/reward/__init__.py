"""Reward modelling on ranked responses."""
