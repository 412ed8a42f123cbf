"""Running a plan: the supervisor, scheduling, restarts and the workers. Ray is behind `launcher.py`."""
