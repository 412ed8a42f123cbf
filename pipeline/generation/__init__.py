"""Text generation: sampling, the KV cache, prefill and decode, detokenization, and continuous batching."""
