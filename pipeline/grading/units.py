"""The common units, which distinguish 5 kg from 5 g, and from 5x. Units are never converted."""

# Each unit with its other spellings, in lower case and without a plural s.
_SPELLINGS = {
    "%": "percent pct",
    "°": "degree deg",
    "mm": "millimetre millimeter",
    "cm": "centimetre centimeter",
    "m": "metre meter",
    "km": "kilometre kilometer",
    "inch": "inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram",
    "kg": "kilogram kilo",
    "oz": "ounce",
    "lb": "pound",
    "ml": "millilitre milliliter",
    "l": "litre liter",
    "gal": "gallon",
    "ms": "millisecond",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "day": "",
    "week": "wk",
    "month": "",
    "year": "yr",
    "am": "a.m",
    "pm": "p.m",
    "mph": "",
    "km/h": "kph",
    "dollar": "usd",
    "euro": "eur",
    "cent": "",
}
UNITS = {spelling: unit for unit, others in _SPELLINGS.items() for spelling in (unit, *others.split())}


def canonical_unit(word: str) -> str:
    """A common unit's symbol, or any other word in lower case and without a plural s."""
    word = word.lower()
    singular = word.removesuffix("s")
    return UNITS.get(word) or UNITS.get(singular, singular)
