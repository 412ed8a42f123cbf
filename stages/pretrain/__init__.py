"""Pretraining: next-token prediction on token shards."""
