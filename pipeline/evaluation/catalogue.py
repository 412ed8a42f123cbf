"""Which evaluations there are, what they fit and what they report. Known without importing torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.data.layouts import Layout
from pipeline.recipe.sources import Evaluate, Source, files_of
from pipeline.store import Store
from pipeline.store.digests import data_ingredient
from pipeline.store.manifest import Product, Snapshot
from pipeline.store.records import digest_of
from pipeline.store.results import result_path


@dataclass(frozen=True)
class Method:
    layout: Layout
    fits: tuple[Product, ...]
    metrics: tuple[str, ...]
    options: tuple[str, ...] = ()  # The keys of `evaluate` that bear on it.
    revision: int = 1


EVALUATIONS = {
    "text": Method("text", ("base", "chat"), ("bits_per_byte", "perplexity")),
    "rankings": Method("ranked", ("reward",), ("accuracy", "margin")),
    "answers": Method("answers", ("chat",), ("right", "wrong", "declined"), ("temperature", "max_new_tokens")),
}


@dataclass(frozen=True)
class Evaluation:
    name: str
    data: list[Source]
    options: dict[str, Any]

    @property
    def method(self) -> Method:
        return EVALUATIONS[self.name]

    @property
    def metrics(self) -> list[str]:
        return [f"{self.name}.{metric}" for metric in self.method.metrics]

    def place(self, store: Store, model: Snapshot) -> Path:
        """Where its result for this model belongs."""
        data = [data_ingredient(file, store.root).digest for file in files_of(self.data)]
        key = digest_of([self.method.revision, self.options, data])[:32]
        return result_path(store.root, model.manifest.digest, f"{self.name}-{key}")


def evaluations_for(product: Product, wanted: Evaluate) -> list[Evaluation]:
    return [
        Evaluation(name, getattr(wanted, name), {key: getattr(wanted, key) for key in method.options})
        for name, method in EVALUATIONS.items()
        if product in method.fits and getattr(wanted, name)
    ]
