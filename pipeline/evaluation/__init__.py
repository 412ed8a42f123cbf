"""Evaluation tasks, their metrics, and the gates that check those metrics."""
