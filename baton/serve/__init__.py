"""The server: the OpenAI API for a language model, and scores for a reward model."""
