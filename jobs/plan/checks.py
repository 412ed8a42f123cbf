from pipeline.planning.checks import Checks

__all__ = ["Checks"]
