"""Finding which name a completion gives in prose, by its capitals."""

import re

_WORD = r"[^\W\d_][\w']*"
# These have a capital only because they open a sentence or label the answer, and so are no part of a name.
_OPENERS = re.compile(
    r"""
    an?|the|is|are|was|were|in|at|on|to|from|by|of|for|with|so|thus|hence|then|just|only|maybe|perhaps|well|yes|ok|sure
    |therefore|finally|probably|likely|definitely|certainly|clearly|obviously|actually|surely|select|choose|pick
    |answer|option|choice|letter|(?:it|that|this|these|those|they|he|she|here|there|we|i|you|what|which)(?:'\w+)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_PARTICLES = ("of", "de", "del", "da", "di", "du", "van", "von")
# These make another name of the same kind. A given name or a title does not: Albert Einstein is Einstein.
_QUALIFIED = re.compile(
    r"\b(?:(?:North|South|East|West)(?:ern)?|Central|Upper|Lower|Inner|Outer|New|Equatorial|Saint|St\.?|San|Santa) \Z"
)
_JOINED = re.compile(rf"({_WORD})(?:-| (?:and|&) (?:the )?)\Z")
_LISTED = re.compile(rf"({_WORD}), ({_WORD}),? (?:and )?\Z")
_IDENTIFIES = re.compile(r"(?:The )?(?P<subject>[^\n,;:!?]{1,80}?) (?:is|are|was|were) the (?P<role>[^\n.,;:!?]+)[.!]?")
_SECOND_CLAIM = re.compile(r"\b(?:is|are|was|were|or|but|not|if|unless|wrong|incorrect)\b")
_THE_ANSWER = re.compile(r"(?:(?:correct|right|best|final) )?(?:answer|option|choice)")


def continues_a_name(before: str) -> bool:
    """Whether a name that follows this text is the end of another name, or of a list of names."""
    before = before[-100:]
    if _QUALIFIED.search(before):
        return True
    matches = [pattern.search(before) for pattern in (_JOINED, _LISTED)]
    return any(all(map(_is_name, match.groups())) for match in matches if match)


def named_subject(text: str, question: str) -> str:
    """The name that a lone sentence such as "Paris is the capital of France" gives as its answer, if it is one.

    A name that the question has too is only the topic, and the answer comes last.
    """
    sentence = _IDENTIFIES.fullmatch(text)
    if not sentence or _SECOND_CLAIM.search(sentence["role"]):
        return ""
    subject = sentence["subject"]
    if _THE_ANSWER.fullmatch(sentence["role"]) and re.fullmatch("[A-J]", subject):
        return subject
    words = [word for word in subject.split() if word not in _PARTICLES]
    if not all(map(_is_name, words)):
        return ""
    asked = set(re.findall(r"\w+", question.casefold()))
    is_topic = not asked.isdisjoint(re.findall(r"\w\w+", " ".join(words).casefold()))
    return "" if is_topic and not _THE_ANSWER.fullmatch(sentence["role"]) else subject


def _is_name(word: str) -> bool:
    return word[0].isupper() and not _OPENERS.fullmatch(word)
