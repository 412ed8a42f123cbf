"""Supervised fine-tuning (SFT) on conversations."""
