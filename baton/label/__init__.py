"""The page on which people rank sampled replies."""
