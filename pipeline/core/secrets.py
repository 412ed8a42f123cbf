"""The one place that knows what a secret looks like, and hides it.

A secret is recognised by where it stands (under a key such as `api_key`, or in a URL), by its form (`hf_...`), or by
its value, once that has been seen in the environment or a recipe. The last also finds what a server has echoed.

`redact` is for messages, and `redacted` for settings that are shown or stored. Both hide whatever may be a secret.
`without_credentials` is for fingerprints. It drops only what surely is one, since dropping a real setting would make
two stages share one result. `redact_url` is for the name of a data file, which must stay the same when its URL is
signed again.
"""

import html
import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, TextIO
from urllib.parse import unquote, urlsplit

MASK = "***"

# Names, in snake case. Only the first kind is unmistakable: a `cookie` or a `target_password` may be a stage's setting.
_CREDENTIAL_NAME = re.compile(
    r"(\w*_)?(api_?key|(access|account|secret|private|subscription)_key(_id)?"
    r"|(access|api|auth|bearer|github|hf|hub|refresh|sas|security|session|wandb)_?token"
    r"|(api|app|client|database|db|proxy)_(password|secret))"
)
_LIKELY_CREDENTIAL_NAME = re.compile(r"(\w*_)?(authorization|credentials?|cookie)|\w+_(password|secret)")
_SECRET_NAME = re.compile(r"\w*(password|passwd|passphrase|secret|connection_string)|(\w*_)?(auth|headers)")
_AMBIGUOUS_NAME = re.compile(r"(\w*_)?(key|token|pass)")
_SPECIAL_TOKEN_NAME = re.compile(r"(\w*_)?(bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end)_token")
# Values. A vocabulary's token is a word or is in brackets, and a column's name is an identifier.
_VOCABULARY_TOKEN = re.compile(r".{,5}|[A-Z]?[a-z]{,9}|.*[\s<>\[\]|].*", re.DOTALL)
_IDENTIFIER = re.compile(r".{,7}|[a-z_.]{,24}\d{,2}")
# A generated credential has a digit before a letter, which a word or a numbered name has not, or else is long.
_GENERATED = re.compile(r"(Bearer|Basic|Token) \S{8,}|(?=\S*\d[A-Za-z])[!-~]{8,}|[!-~]{24,}")

_URL = re.compile(r"(?<=\w://)[^\s\x00-\x1f\"<>`]*[^\s\x00-\x1f\"<>`'.,:;)\]}]")
_PASSWORD_IN_URL = re.compile(r"^[^/:]*:(?!\d+[/?])([^?]*|[^/]*)@")
_USER_IN_URL = re.compile(r"(?<=\bhttp://)[^\s/:@?]+(?=@)|(?<=\bhttps://)[^\s/:@?]+(?=@)", re.IGNORECASE)
_PARAMETER = re.compile(r"(?<=[?&])(?:([^=&?]*)=)?([^&]+)")
_PUBLIC_PARAMETERS = ("download", "dl", "raw", "export", "format", "ref", "revision", "split", "version")
_SIGNATURE = re.compile(r"[?&](sig|[\w-]*signature)=", re.IGNORECASE)
_PART_OF_SIGNATURE = re.compile(r"x_(amz|goog)_.*|sig|signature|expires|policy|\w*(access|key)_\w*id|sk?[etv]")
_TOKEN_FORMS = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(sk-|gh[pos]_)[\w-]{30,})|(?<=\bBearer )(?=\S*\d)[\w.~+/=-]{8,}")
_ASSIGNMENT = re.compile(r"(?=([\w.-]+)[\"']?(?:=|: )[\"']?([^\s\"'{}]+))\w+")

# Shorter values, such as `none` and `EMPTY`, are placeholders and ordinary words. Settings are read back, so there a
# value must be longer still before every path or name that contains it is hidden.
_SHORTEST_IN_MESSAGES = 6
_SHORTEST_IN_SETTINGS = 16
_RECOGNISABLE_PREFIX = 16  # Messages get truncated, so this much of a secret is hidden even without the rest.

_remembered: set[str] = set()


def redact(text: str) -> str:
    """Return a message with its secrets masked, also where they are JSON-escaped or percent-encoded."""
    return _masked(text, _known_values(_SHORTEST_IN_MESSAGES))


def redacted(settings: Any) -> Any:
    """Return a copy of a JSON value with its secrets masked. Keys may be dotted, as in an override."""
    known = _known_values(_SHORTEST_IN_SETTINGS)

    def copy(value: Any, names: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            return {copy(key, ()): copy(item, _descend(names, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, names) for item in value]
        if _is_secret(names, value):
            return MASK
        return _masked(value, known) if isinstance(value, str) else value

    return copy(settings, ())


def redact_url(location: str) -> str:
    """Strip any password from a URL, and from a web URL also the query, which may hold a signature."""
    if not location.lower().startswith(("http://", "https://")):
        return re.sub(r"(?<=://)[^/:@]*:.*@", "", location, count=1)
    url = urlsplit(location)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def without_credentials(settings: Any, names: tuple[str, ...] = ()) -> Any:
    """Return a copy of a JSON value that stays the same when a credential in it is added, rotated or removed."""
    if isinstance(settings, str):
        return _URL.sub(lambda url: _unsigned(url[0]), settings)
    if isinstance(settings, list):
        return [without_credentials(item, names) for item in settings]
    if not isinstance(settings, dict):
        return settings
    kept = {}
    for key, value in settings.items():
        path = _descend(names, key)
        stripped = without_credentials(value, path)
        held_only_credentials = stripped == {} and value != {}
        if not held_only_credentials and not _is_credential(path, value):
            kept[key] = stripped
    return kept


def remember(settings: Any) -> None:
    """Have this process hide the secrets in a JSON value from here on, wherever else they turn up."""
    _remembered.update(_secrets_in(settings, ()))


def remember_assignment(text: str) -> None:
    """Like `remember`, for a `KEY=VALUE` from the command line, which an error may quote before it is parsed."""
    for key, value in _ASSIGNMENT.findall(text):
        remember({key: value.split(",")})


class RedactingStream:
    """Wraps a text stream, to redact what libraries and tracebacks print to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # click writes bytes, to learn from the error that this is a text stream.
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _snake_case(key: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", str(key)).lower()


def _descend(names: tuple[str, ...], key: object) -> tuple[str, ...]:
    return (*names, *_snake_case(key).split("."))


def _is_credential(names: tuple[str, ...], value: Any) -> bool:
    """Whether a value surely is a credential, given the keys that lead to it."""
    if not _may_be_credential(names, value):
        return False
    is_for_a_client = any(name.endswith(("init_kwargs", "headers")) for name in names)
    return bool(is_for_a_client or _CREDENTIAL_NAME.fullmatch(names[-1]) or _GENERATED.fullmatch(value))


def _may_be_credential(names: tuple[str, ...], value: Any) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if names[-1] == "token":
        is_for_the_hub = any(name.endswith("init_kwargs") for name in names)
        return is_for_the_hub or not _VOCABULARY_TOKEN.fullmatch(value)
    return bool(_CREDENTIAL_NAME.fullmatch(names[-1]) or _LIKELY_CREDENTIAL_NAME.fullmatch(names[-1]))


def _is_secret(names: tuple[str, ...], value: Any) -> bool:
    """Whether a value may be a secret, given the keys that lead to it."""
    if not names or not value:
        return False
    *parents, name = names
    if not isinstance(value, str):
        return type(value) is int and name.endswith("password")
    if _may_be_credential(names, value) or _SECRET_NAME.fullmatch(name):
        return True
    if parents and parents[-1].endswith(("headers", "credentials", "secrets")) and parents[:-1] != ["stages"]:
        return True
    if not _AMBIGUOUS_NAME.fullmatch(name) or _SPECIAL_TOKEN_NAME.fullmatch(name):
        return False
    return not _VOCABULARY_TOKEN.fullmatch(value) and not _IDENTIFIER.fullmatch(value)


def _secrets_in(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, _descend(names, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, names)
    elif names[-1:] == ("key_variable",):
        yield os.environ.get(str(value), "").strip()
    elif _is_secret(names, value):
        yield re.sub(r"^(Bearer|Basic|Token) ", "", str(value).strip())
    elif isinstance(value, str):
        for url in _URL.findall(value):
            yield from _secrets_in_url(url)


def _secrets_in_url(url: str) -> Iterator[str]:
    login = _PASSWORD_IN_URL.match(url)
    if login:
        yield unquote(login[1])
        yield b64encode(unquote(login[0][:-1]).encode()).decode()  # As an Authorization header has it.
    for name, value in _PARAMETER.findall(url):
        if name not in _PUBLIC_PARAMETERS and not _IDENTIFIER.fullmatch(value):
            yield unquote(value)


def _masked(text: str, known: re.Pattern[str] | None) -> str:
    text = _URL.sub(lambda url: _masked_url(url[0]), text)
    text = _USER_IN_URL.sub(MASK, text)
    text = _TOKEN_FORMS.sub(MASK, text)
    return known.sub(MASK, text) if known else text


def _masked_url(url: str) -> str:
    def masked_parameter(parameter: re.Match[str]) -> str:
        name, value = parameter.groups()
        if name is None:
            return value if "." in value or "/" in value else MASK  # A glob may have a `?`.
        return parameter[0] if name in _PUBLIC_PARAMETERS else f"{name}={MASK}"

    address, question_mark, query = _PASSWORD_IN_URL.sub(f"{MASK}@", url).partition("?")
    return address + _PARAMETER.sub(masked_parameter, question_mark + query)


def _unsigned(url: str) -> str:
    address, _, query = _PASSWORD_IN_URL.sub("", url).partition("?")
    kept = []
    for parameter in filter(None, query.split("&")):
        name, _, value = parameter.partition("=")
        name = _snake_case(name)
        is_signature = _SIGNATURE.search(url) and _PART_OF_SIGNATURE.fullmatch(name)
        if not is_signature and not _may_be_credential((name,), value):
            kept.append(parameter)
    return f"{address}?{'&'.join(kept)}" if kept else address


def _known_values(shortest: int) -> re.Pattern[str] | None:
    return _pattern_of(frozenset(_remembered), frozenset(os.environ.items()), shortest)


@lru_cache(maxsize=4)
def _pattern_of(
    remembered: frozenset[str], environment: frozenset[tuple[str, str]], shortest: int
) -> re.Pattern[str] | None:
    values = set(remembered)
    for name, value in environment:
        if name.upper().endswith(("_KEY", "_TOKEN")):
            values.add(value.strip())
        values.update(_secrets_in({name: value}, ()))
    secrets = [value for value in values if len(value) >= shortest and not _is_path(value)]
    longest_first = sorted(secrets, key=len, reverse=True)
    whole = ["".join(map(_any_encoding, value)) for value in longest_first]
    cut_short = ["".join(map(_any_encoding, value[:_RECOGNISABLE_PREFIX])) + r"[^\s\"'`]*" for value in longest_first]
    return re.compile("|".join(whole + cut_short)) if whole else None


def _is_path(value: str) -> bool:
    """Whether a value only says where a key is kept. A key in base64 may start with a slash too, but has no dot."""
    return value.startswith(("/", "~/", "./", "../")) and ("." in value or os.path.lexists(value))


def _any_encoding(character: str) -> str:
    """A pattern for one character: plain, or escaped for JSON, a URL or HTML, perhaps twice."""
    if character.isascii() and character.isalnum():
        return character
    percent = "".join(f"%(25)?{byte:02x}" for byte in character.encode(errors="replace"))
    escapes = rf"\\{{1,4}}u{ord(character):04x}|{percent}|&#x?(0*{ord(character)}|{ord(character):x});"
    return rf"(?:(?i:{escapes})|{re.escape(html.escape(character))}|\\{{,3}}{re.escape(character)})"
