"""Local and remote files: paths, retries, the cache, integrity and text."""
