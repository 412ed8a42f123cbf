"""How well a reward model orders responses."""

from collections.abc import Sequence

import numpy as np

from pipeline.data.examples import Group, encode_ranking
from pipeline.data.rows import Ranking
from pipeline.evaluation.subject import Subject
from pipeline.store.manifest import Metrics


def encode(subject: Subject, ranking: Ranking) -> tuple[Group, bool]:
    return encode_ranking(subject.blueprint.chat, subject.blueprint.context, ranking)


def measure(subject: Subject, groups: Sequence[Group]) -> Metrics:
    """Over all pairs in which one response is preferred. Equal rewards count as wrong."""
    rows = [row for group in groups for row in group.rows]
    flat = subject.map(lambda batch: subject.network(batch).tolist(), rows, max(len(row.ids) for row in rows))
    rewards = np.split(np.array(flat), np.cumsum([len(group.rows) for group in groups])[:-1])
    margins = np.concatenate([(r[:, None] - r)[group.preferred] for group, r in zip(groups, rewards, strict=True)])
    return {"accuracy": float((margins > 0).mean()), "margin": float(margins.mean())}
