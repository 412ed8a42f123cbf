"""A script that reads JSON lines of `[reference, expression]`, and prints Math-Verify's verdict on each.

It is a process of its own because Math-Verify's timeouts work only in a main thread, which a Ray actor does not
offer. Without them, one completion such as `9^9^9^9` would hang the run.
"""

import json
import logging
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

# Its removal of units would take `2ab` and `2t` for 2. The caller has removed the real ones.
_NORMALIZATION = replace(LatexExtractionConfig().normalization_config, units=False)
_BOX_FIRST = LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NORMALIZATION)


@lru_cache(maxsize=1024)
def parsed(latex: str) -> list[Any]:
    """The first match is the box. If that cannot be parsed, no part of its content may stand in for it."""
    return parse(rf"\boxed{{{latex}}}", [_BOX_FIRST], fallback_mode="no_fallback", extraction_mode="first_match")


def main() -> None:
    logging.disable(logging.CRITICAL)  # A timeout is logged with the whole completion.
    for line in sys.stdin:
        reference, expression = json.loads(line)
        gold = parsed(reference)
        print(json.dumps(bool(verify(gold, parsed(expression))) if gold else None), flush=True)


if __name__ == "__main__":
    main()
