"""Rewriting LaTeX, Markdown and Unicode as plain text, so that a number or a word has one spelling."""

import re
import unicodedata

# Scripts that put no spaces between words: Thai to Myanmar, Khmer, kana and Han.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
LATEX_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|it|rm)|mbox)\s*\{([^{}]*)\}")

_CHARACTERS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FIGURE DASH}\N{HYPHEN}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{DOT OPERATOR}", "*")
    | dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}\N{DIVISION SIGN}", "/")
    | {
        "\N{EM DASH}": " ",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
        "\N{ARABIC PERCENT SIGN}": "%",
    }
)
_DECIMAL = r"-?\d+(?:[.,]\d+)*"
# In order, each pattern and its replacement.
_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>]*>>", ""),  # GSM8K's calculator annotations.
        (r"</?[a-z]+>", " "),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\*\*|__|`|\\(?:left|right|displaystyle)\b|\\boxed(?= )|\\!\s*", ""),
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?==)", " "),
        (r"\{,\}", ","),
        (r"\\[,;: ()\[\]]|\\q?quad\b|~", " "),
        (r"\\(?=[%$])", ""),
        (r"\^\s*(?:\\circ|\{\\circ\})", "°"),
        (r"\\(?:times|cdot)(?![a-z])", "*"),
        (r"\\approx(?![a-z])", "="),
        (r"\^\{(-?\d+)\}", r"^\1"),
        (r"\\[dt]?frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),  # A mixed number.
        (rf"\\[dt]?frac\{{({_DECIMAL})\}}\{{({_DECIMAL})\}}", r"\1/\2"),
        (r"[^\S\n]+", " "),
    )
]


def plain_characters(text: str) -> str:
    """Use ASCII for digits, signs and powers, and drop invisible marks."""
    if text.isascii():
        return text
    # NFKC alone would turn ten squared into 102, and one and a half into 11/2.
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_CHARACTERS)
    return "".join(str(unicodedata.decimal(char, char)) for char in text if unicodedata.category(char) != "Cf")


def plain(text: str) -> str:
    """Apply `plain_characters`, and remove markup and currency signs. LaTeX with no plain form, like a root, stays."""
    text = LATEX_TEXT.sub(r" \1", plain_characters(text))
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    text = _without_currency(text)
    # Elsewhere a hyphen and a space are a dash, or begin an item of a list.
    return re.sub(r"(\A|= ?|\bis )- (?=\d)", r"\1-", re.sub(" +", " ", text).strip())


def _without_currency(text: str) -> str:
    signs = {ord(char): "$" for char in set(text) if unicodedata.category(char) == "Sc"}
    text = re.sub(r"(?<=[A-Za-z])\$(?=\d)", " ", text.translate(signs))  # R$5 is not the name R5.
    return text.replace("-$ ", "-").replace("$", "")
