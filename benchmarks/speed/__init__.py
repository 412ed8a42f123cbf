"""Baton's speed compared with its peers', such as transformers and TRL. See docs/performance.md."""
