"""Next-token prediction on token shards."""
