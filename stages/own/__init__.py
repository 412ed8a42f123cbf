"""Custom stages: the base class that a user subclasses, and the task that runs it."""
