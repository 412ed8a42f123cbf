"""Several runs of one recipe: sweeps and forecasts."""
