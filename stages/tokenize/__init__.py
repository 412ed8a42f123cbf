"""Turns raw text into a tokenizer and token shards."""
