"""A script that reads JSON lines of `[answer, completion]`, and prints whether each completion is right.

It is a process of its own because Math-Verify's timeouts work only in a main thread, which a Ray Train worker does not
offer. Without them, one completion such as `9^9^9^9` would hang the run.
"""

import json
import logging
import re
import sys

_DELIMITER = re.compile(r"(?<!\\)\$|\\boxed|\\[(\[]")
_PROSE = re.compile(r"(?<![\\\w{])(?<!\{ )[^\W\d]{2,}\b[:,)!?]?(?:\s|$)|\n")


def delimited(completion: str) -> str:
    """Mark an expression that ends a completion as LaTeX. Otherwise `2x + 1` would be read as its last number."""
    expression = _PROSE.split(completion.strip(" .*\n"))[-1].strip(" *")
    is_bare = re.search(r"[A-Za-z(\[^]", expression) and not _DELIMITER.search(completion)
    return f"${expression}$" if is_bare else completion


def main() -> None:
    from math_verify import parse, verify

    logging.disable(logging.CRITICAL)  # A timeout is logged with the whole completion.
    for line in sys.stdin:
        answer, completion = json.loads(line)
        # It looks for LaTeX only within delimiters, and data sets often leave them out.
        expected = parse(answer if _DELIMITER.search(answer) else f"${answer}$")
        print(
            json.dumps(bool(verify(expected, parse(delimited(completion)) or parse(completion))) if expected else None),
            flush=True,
        )


if __name__ == "__main__":
    main()
