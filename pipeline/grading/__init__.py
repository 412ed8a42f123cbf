"""The one grader, which rewards, `rank` and evaluations share. It imports no torch, so that `baton plan` can use it.

`references` reads a row's answer as a number, an expression or words. `final_answer` finds where a completion commits
to its own. `numbers`, `expressions` and `words` each compare one kind, and `grader` chooses among them.
"""

# In the key of cached evaluations. Raise it whenever a completion may get another verdict.
GRADER_REVISION = 2
