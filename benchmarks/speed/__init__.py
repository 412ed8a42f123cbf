"""Baton's training speed on one GPU, beside transformers' and TRL's trainers. See docs/gpus.md."""
