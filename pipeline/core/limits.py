"""Size limits for one row, set well above real data, so that a malformed file is rejected before it exhausts memory."""

from pipeline.core.errors import UsageError

ROW_CHARACTERS = 2**24
NESTING = 200
RESPONSES = 256
# An Excel workbook keeps all its text in one shared-strings table, which must be loaded in full.
WORKBOOK_TEXT_BYTES = 2**29


class Unreadable(UsageError):
    """The rest of a file cannot be read. The message lacks the file's name, which the caller adds."""


def too_long(line: int) -> Unreadable:
    return Unreadable(f"line {line}: a row is longer than {ROW_CHARACTERS:,} characters, the most that Baton reads")


def too_deep(line: int) -> Unreadable:
    return Unreadable(f"line {line}: a row is nested more than {NESTING} levels deep, the most that Baton reads")
