"""Making a recipe portable: its local data, models and code go into the store, where a cluster can read them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jobs.plan.plan import Plan
from pipeline.config.corpus import CorpusSource
from pipeline.config.sources import DecontaminationSource, EvaluationSource, Source
from pipeline.config.user_code import UserCode
from pipeline.data.sources import list_files
from pipeline.io.urls import is_remote
from pipeline.store import Store
from pipeline.store.code.files import PinnedFiles
from pipeline.store.folders import model_files
from pipeline.store.inputs import Folder, Input, UserFunction
from pipeline.store.names import FUNCTION
from pipeline.store.uploads import LISTING, upload_data, upload_folder

# What a source is for, by the recipe key that it stands under. That decides its default split.
_SOURCE_CLASSES: dict[str, type[Source]] = {
    "evaluate": EvaluationSource,
    "decontaminate": DecontaminationSource,
    "corpus": Source,
}


def portable(plan: Plan, store: Store, log: Callable[[str], None]) -> dict[str, Any]:
    """Upload the recipe's local files to the store, and return a recipe that points at them. Fingerprints are kept."""
    return Uploader(store, log).portable(plan)


@dataclass(frozen=True)
class Uploader:
    """It remembers what it has uploaded, so the recipes of a sweep share one."""

    store: Store
    log: Callable[[str], None]
    _sources: dict[tuple[Any, ...], dict[str, Any]] = field(default_factory=dict)
    _projects: dict[str, str] = field(default_factory=dict)

    def portable(self, plan: Plan) -> dict[str, Any]:
        document = plan.recipe.document
        new_names = {name: self._upload_input(source) or name for name, source in plan.external_inputs.items()}
        for block in document["stages"].values():  # The head imports those after `--until` too.
            user_stage = FUNCTION.fullmatch(block["kind"])
            if user_stage:
                new_names[block["kind"]] = self._upload_user_stage(*user_stage.groups())
        # The stages' names are not rewritten, whatever they are.
        stages = {name: self._rewritten(block, new_names) for name, block in document["stages"].items()}
        return self._rewritten(document | {"stages": {}}, new_names) | {"stages": stages}

    def _rewritten(self, value: Any, new_names: dict[str, str], source_class: type[Source] = Source) -> Any:
        """Copy a part of the recipe, with its sources uploaded and its inputs renamed."""
        if isinstance(value, list):
            return [self._rewritten(item, new_names, source_class) for item in value]
        if not isinstance(value, dict):
            return new_names.get(value, value)
        is_source = isinstance(value.get("source"), str) and value.keys() <= CorpusSource.model_fields.keys()
        if is_source:
            block = value | self._upload_source(value, source_class)
            if "filter" in block:
                block["filter"] = self._rewritten(block["filter"], new_names)
            return block
        block = {}
        for key, item in value.items():
            new_key = new_names.get(key, key)  # A weighted reward is named by its key.
            block[new_key] = self._rewritten(item, new_names, _SOURCE_CLASSES.get(key, source_class))
        return block

    def _upload_source(self, block: dict[str, Any], source_class: type[Source]) -> dict[str, Any]:
        """Return the keys that change when the source is uploaded. An upload holds only the files of its split."""
        source = source_class.model_validate({key: block[key] for key in block if key in source_class.model_fields})
        if is_remote(source.source) or source.source.endswith(LISTING):
            return {}
        key = (source.source, source.format, source.subset)
        if key not in self._sources:
            self.log(f"Putting {source.source} into the store")
            files = list_files(source)
            self._sources[key] = {"source": upload_data(files, self.store.root), "split": files[0].part, "config": None}
        return self._sources[key]

    def _upload_input(self, source: Input) -> str | None:
        """Upload a local model folder or function and return its new name, or None if it is not local."""
        if isinstance(source, Folder) and not is_remote(source.name):
            return str(upload_folder(source.folder(), model_files(source.folder()), self.store.root))
        if isinstance(source, UserFunction):
            return f"{self._upload_project(source.files)}:{source.attribute}"
        return None

    def _upload_user_stage(self, file: str, name: str) -> str:
        code = UserCode.read(file, name)
        files = PinnedFiles.of(code.project, self.store.root)
        code.loaded.tracer.check_against(files)  # This records the files that it read as it was imported.
        return f"{self._upload_project(files)}:{name}"

    def _upload_project(self, files: PinnedFiles) -> str:
        """Upload a Python file with the modules and files that it uses, and return its new location."""
        file = files.project.file
        if is_remote(file):
            return file
        if file not in self._projects:
            paths = files.to_upload()
            root = Path(os.path.commonpath([files.project.root(files.folder), *paths]))
            others = [str(path.relative_to(root)) for path in paths if path != Path(file)]
            if others:
                self.log(f"Putting {file} into the store, with {', '.join(others):.500}")
            folder = upload_folder(root, paths, files.store_root, keep_modes=True)
            self._projects[file] = str(folder / Path(file).relative_to(root).as_posix())
        return self._projects[file]
