"""Data loading: sources, file readers, row layouts, chat templates, token shards and the sampler."""
