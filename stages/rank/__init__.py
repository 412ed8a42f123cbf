"""Ranks sampled completions with a reward model or function, instead of human raters."""
