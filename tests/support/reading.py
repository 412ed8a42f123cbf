"""Reading a file as a recipe's `data` would."""

from pipeline.config.sources import Source
from pipeline.data.layouts import read_rows
from pipeline.data.rows import row_as_json
from pipeline.data.sources import list_files
from pipeline.data.stats import DataStats


def read(source, layout, **options):
    """The rows as `baton data --dump` gives them, and the account."""
    stats = DataStats()
    return [
        row_as_json(row) for row in read_rows(list_files(Source(source=str(source), **options)), layout, stats)
    ], stats
