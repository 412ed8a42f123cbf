"""The machinery that runs stages. It knows no stage by name."""
