"""Proximal policy optimization (PPO) against a reward model or function."""
