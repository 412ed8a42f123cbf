"""Raw text to a tokenizer and token shards."""
