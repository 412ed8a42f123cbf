"""`baton doctor`: whether a machine or a cluster can train."""
