from pipeline.data.misreads import reading_fault

__all__ = ["reading_fault"]
