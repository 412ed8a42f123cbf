"""`baton serve`: an OpenAI-compatible API for a language model, or a scoring API for a reward model."""
