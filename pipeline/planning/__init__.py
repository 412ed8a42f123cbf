"""What a kind of stage is, and the checks and estimates that kinds share. Importing it imports no torch."""
