"""Building, loading and running stock Hugging Face models."""
