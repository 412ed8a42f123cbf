"""A script that reads JSON lines of `[answer, completion]`, and prints whether each completion is right.

It is a process of its own because Math-Verify's timeouts work only in a main thread, which a Ray Train worker does not
offer. Without them, one completion such as `9^9^9^9` would hang the run.
"""

import json
import logging
import sys


def main() -> None:
    from math_verify import parse, verify

    logging.disable(logging.CRITICAL)  # A timeout is logged with the whole completion.
    for line in sys.stdin:
        answer, completion = json.loads(line)
        # It looks for LaTeX only within delimiters, and data sets often leave them out.
        expected = parse(answer if "$" in answer or "\\boxed" in answer else f"${answer}$")
        print(json.dumps(bool(verify(expected, parse(completion))) if expected else None), flush=True)


if __name__ == "__main__":
    main()
