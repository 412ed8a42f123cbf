"""Users' files as rows, conversations as tokens, and the order in which both are read."""
