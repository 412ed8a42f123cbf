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

# Math-Verify's unit removal would read `2ab` and `2t` as 2. The caller has already removed real units.
_NORMALIZATION = replace(LatexExtractionConfig().normalization_config, units=False)
_BOX_FIRST = LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NORMALIZATION)


@lru_cache(maxsize=1024)
def parsed(latex: str) -> list[Any]:
    """Parse the whole expression or nothing. With a fallback, Math-Verify would settle for a part of it."""
    return parse(rf"\boxed{{{latex}}}", [_BOX_FIRST], fallback_mode="no_fallback", extraction_mode="first_match")


def main() -> None:
    logging.disable(logging.CRITICAL)  # A timeout is logged with the whole completion.
    for line in sys.stdin:
        reference, expression = json.loads(line)
        gold = parsed(reference)
        print(json.dumps(bool(verify(gold, parsed(expression))) if gold else None), flush=True)


if __name__ == "__main__":
    main()
