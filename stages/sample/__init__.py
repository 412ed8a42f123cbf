"""Samples several completions per prompt, for human raters or a rank stage to rank."""
