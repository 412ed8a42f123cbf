"""The grader that rewards, `rank` and evaluations share. It imports no torch, so that `baton plan` can use it.

`references` parses a row's answer as a number, an expression or words. `final_answer` extracts a completion's answer.
`numbers`, `expressions`, `choices` and `words` each compare one kind of answer, and `grader` chooses among them.
"""

# Part of the cache key of evaluations. Raise it whenever a change may alter a verdict.
GRADER_REVISION = 4
