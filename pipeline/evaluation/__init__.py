"""Metrics, and the gates that judge them."""
