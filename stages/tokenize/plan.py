"""Planning a `tokenize` stage, which runs as parallel tasks and needs no workers."""

from typing import Any

from pipeline.config.recipe import StageSpec
from pipeline.data.sources import files_of
from pipeline.planning.checks import CheckContext
from pipeline.planning.data_checks import check_data
from pipeline.planning.import_checks import is_importable
from pipeline.planning.kind import Kind
from pipeline.store import Store
from pipeline.store.inputs import UserFunction
from pipeline.store.manifest import Manifest, Origin
from pipeline.training.context import TaskPool
from stages.tokenize.config import TokenizeConfig


class TokenizeKind(Kind[TaskPool]):
    on_workers = False

    def check(self, stage: StageSpec, context: CheckContext) -> None:
        config = stage.config
        assert isinstance(config, TokenizeConfig)
        with context.at(stage, "data"):
            # A submitted job's filters may need modules that only the cluster has. Its own plan tries them there.
            functions = [context.ready[name] for name in config.filter_roles()]
            can_filter = all(is_importable(function) for function in functions if isinstance(function, UserFunction))
            filters = config.filter_chains(context.ready) if can_filter else []
            context.checks.once(check_data, files_of(config.sources()), "text", config.max_bad_rows, filters)
        with context.at(stage, "decontaminate"):
            if stage.test_sets:
                from stages.tokenize.decontamination import check_test_sets

                test_sets = {task: files_of(sources) for task, sources in stage.test_sets.items()}
                are_named = config.decontaminate is not True
                context.checks.once(check_test_sets, test_sets, are_named, bool(stage.test_benchmarks))
            if stage.test_benchmarks:
                from stages.tokenize.benchmarks import check_benchmarks

                context.checks.once(check_benchmarks, stage.test_benchmarks)

    def fingerprint(self, stage: StageSpec, origin: Origin, store: Store) -> Origin:
        """Tokenizing draws nothing at random, and the weights matter to it only where they split `max_tokens`."""
        settings = dict(origin.settings)
        if "max_tokens" not in settings:
            settings.pop("weights", None)
        return origin.model_copy(update={"seed": 0, "settings": settings})

    def recipe_block(self, block: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
        """An existing tokenizer rules out the keys for training one."""
        unused = ("vocab_size", "sample_bytes") if "tokenizer" in manifest.origin.inputs else ()
        return {key: value for key, value in block.items() if key not in unused}
