"""Reward functions: one interface for scoring completions in RL, ranking and evaluation.

A reward is a reward model, any other classifier, a generative judge, a user's Python function, a built-in one, or a
weighted sum of these. Each takes text, so it need not share the policy's tokenizer.
"""
