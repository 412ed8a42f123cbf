"""Everything that imports Ray: the driver, the launcher, and the preflight checks."""
