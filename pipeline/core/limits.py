"""Size limits for data and recipes, set well above real use, so that bad input is rejected before it fills memory."""

from pipeline.core.errors import UsageError

ROW_CHARACTERS = 2**24
NESTING = 200
RESPONSES = 256
# An Excel workbook keeps all its text in one shared-strings table, which must be loaded in full.
WORKBOOK_TEXT_BYTES = 2**29
WORKBOOK_STRINGS = 2**22
SHEET_ROWS = 2**20  # Excel's own limit.
XML_ELEMENTS = 2**19

RECIPE_CHARACTERS = 2**20
RECIPE_VALUES = 2**16

BATCH_SIZE = 2**20
GROUP_SIZE = 2**12
LAYERS = 2**10
WIDTH = 2**17
HEADS = 2**12
EXPERTS = 2**14
CONTEXT = 2**24
VOCAB_SIZE = 2**21
LORA_RANK = 2**14
WORKERS = 2**20


def tokenized_characters(max_length: int) -> int:
    """How much of a text is tokenized to find its first `max_length` tokens. Prose has about 4 characters a token."""
    return 2**17 + 16 * max_length


class Unreadable(UsageError):
    """The rest of a file cannot be read. The message lacks the file's name, which the caller adds."""


def too_long(number: int, unit: str = "line") -> Unreadable:
    return Unreadable(f"{unit} {number}: a row is longer than {ROW_CHARACTERS:,} characters, the most that Baton reads")


def too_deep(line: int) -> Unreadable:
    return Unreadable(f"line {line}: a row is nested more than {NESTING} levels deep, the most that Baton reads")
