"""What a stage or an evaluation accepts as an input."""

from dataclasses import dataclass

from pipeline.core.errors import UsageError
from pipeline.store.manifest import Product

PRODUCTS = {
    "tokens": "a tokenized corpus",
    "base": "a base model",
    "chat": "a chat model",
    "reward": "a reward model",
    "samples": "sampled replies",
    "rankings": "ranked replies",
}


@dataclass(frozen=True)
class InputSpec:
    """An input of a stage."""

    named: str | None  # What the recipe asks for, if anything.
    accepts: tuple[Product, ...]  # Empty where anything with a tokenizer will do.
    # Otherwise the nearest earlier stage of the first of these kinds that there is or, with none, that will do.
    default_kinds: tuple[str, ...] = ()

    def check(self, name: str, product: Product, user: str = "this") -> None:
        if self.accepts and product not in self.accepts:
            wanted = " or ".join(PRODUCTS[each] for each in self.accepts)
            raise UsageError(f"`{name}` is {PRODUCTS[product]}, and {user} needs {wanted}.")
