"""What a plan checks of an `average` stage."""

from pipeline.config.recipe import Recipe, StageSpec
from pipeline.config.shapes import Dimensions
from pipeline.core.errors import UsageError
from pipeline.planning.checks import CheckContext
from pipeline.planning.estimates import Estimate, EstimateContext, Output
from pipeline.planning.kind import Kind
from pipeline.store import Store
from pipeline.store.folders import read_model_config
from pipeline.store.manifest import Origin, Product
from pipeline.training.workers import Workers
from stages.average.config import AverageConfig


class AverageKind(Kind[Workers]):
    def check(self, stage: StageSpec, context: CheckContext) -> None:
        """Models that exist are compared in full. Of the others, the recipe shows only the kind and the main sizes."""
        config = stage.config
        assert isinstance(config, AverageConfig)
        names = list(stage.inputs.values())
        with context.at(stage, "from"):
            _check_declared(stage, _common_product({name: _product(name, context) for name in names}), context.recipe)
            _check_sizes({name: _dimensions(name, context) for name in names})
            existing = {name: context.ready[name] for name in names if name in context.ready}
            if existing:
                from stages.average.compatibility import check_models  # It imports torch.

                context.warnings.extend(context.checks.once(check_models, existing, config.allow_different_configs))

    def estimate(self, stage: StageSpec, context: EstimateContext) -> tuple[Estimate, Output]:
        _, output = super().estimate(stage, context)
        dimensions = output.shape.dimensions
        return Estimate(parameters=dimensions.parameters if dimensions else None), output

    def fingerprint(self, stage: StageSpec, origin: Origin, store: Store) -> Origin:
        """Nothing in it is random."""
        return origin.model_copy(update={"seed": 0})


def _product(name: str, context: CheckContext) -> Product:
    return context.ready[name].product() if name in context.ready else context.recipe.stages[name].config.product


def _common_product(products: dict[str, Product]) -> Product:
    """A base model and a chat model may be averaged, which gives a chat model."""
    rewards = [name for name, product in products.items() if product == "reward"]
    others = [name for name in products if name not in rewards]
    if rewards and others:
        raise UsageError(f"`{rewards[0]}` is a reward model and `{others[0]}` is not, so they cannot be averaged.")
    return "chat" if "chat" in products.values() else next(iter(products.values()))


def _check_declared(stage: StageSpec, product: Product, recipe: Recipe) -> None:
    """The recipe is wired before any outside model is read, so it takes an average of those for a chat model.

    For a base model that does harm only if it would then displace a `pretrain` stage as a default `from`.
    """
    has_pretraining = any(other.config.counts_as() == "pretrain" for other in recipe.stages.values())
    must_match = product == "reward" or has_pretraining or "makes" in stage.config.model_fields_set
    if must_match and stage.config.product != product:
        raise UsageError(f"These models average to a {product} model. Set `makes: {product}` on this stage.")


def _dimensions(name: str, context: CheckContext) -> Dimensions | None:
    """A model that is yet to be trained has the sizes of the one that it descends from."""
    while name not in context.ready:
        stage = context.recipe.stages[name]
        if "from" not in stage.inputs:
            return stage.shape.dimensions
        name = stage.inputs["from"]
    return Dimensions.of(read_model_config(context.ready[name].folder(weights=False)))


def _check_sizes(dimensions: dict[str, Dimensions | None]) -> None:
    """The vocabulary is left out, since a stage may still add tokens."""
    sizes = {name: f"{size.layers} layers of width {size.width}" for name, size in dimensions.items() if size}
    first = next(iter(sizes), "")
    differing = [name for name in sizes if sizes[name] != sizes[first]]
    if differing:
        raise UsageError(
            f"`{first}` has {sizes[first]}, and `{differing[0]}` has {sizes[differing[0]]}. "
            "Only models of one shape can be averaged."
        )
