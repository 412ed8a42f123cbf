from baton import Stage


class Hinge(Stage):
    """Raise the best reply over the worst, each against the reference, until it leads by `margin`."""

    layout = "ranked"
    reports = ("lead",)
    uses_reference = True

    margin: float = 1.0

    def conversations(self, row):
        ranked = [reply for _, reply in sorted(zip(row.scores, row.responses, strict=True))]
        return [[*row.prompt, {"role": "assistant", "content": reply}] for reply in (ranked[-1], ranked[0])]

    def loss(self, row, logprobs, reference):
        best, worst = ((ours - theirs).sum() for ours, theirs in zip(logprobs, reference, strict=True))
        return {"loss": (self.margin - (best - worst)).relu(), "lead": best - worst}
