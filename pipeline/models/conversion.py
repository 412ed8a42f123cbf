"""Between a model's tensors as they are published and as they are in memory, by transformers' own conversion.

The two differ for many families. Mixtral's files have three matrices for each expert, which in memory are two stacked
tensors for each layer, and most vision-language models are renamed. transformers converts a whole model at once. Here
its transforms are applied to one group of tensors at a time, so that no rank ever holds the whole model.

A `skeleton` is the model on the meta device: it has every name and shape, and no values.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    apply_converters,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.integrations import deepspeed as zero3_loader
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

Shapes = Mapping[str, torch.Size]


@dataclass
class _Group:
    """Stored tensors that are converted together, such as one layer's experts."""

    first_name: str  # The name in memory of the first tensor that they give.
    converter: WeightConverter | None  # None for one tensor, which is at most renamed.
    members: list[tuple[str, str | None]] = field(default_factory=list)  # Each stored name, and the pattern it matches.


class StoredWeights:
    """A model's stored tensors, under the names and in the shapes that they have in memory."""

    def __init__(self, skeleton: PreTrainedModel, shapes: Shapes, read: Callable[[str], Tensor]) -> None:
        """`shapes` and `read` take the names that the files have."""
        self._skeleton = skeleton
        self._read_stored = read
        self._last_group: dict[str, Tensor] = {}  # Cached, since a group's tensors are read one after another.
        transforms = get_model_conversion_mapping(skeleton)
        groups, self.unexpected = _group_stored_names(skeleton, transforms, shapes)
        self.transforms = [transform for transform in transforms if transform.was_used()]
        self._groups: dict[str, _Group] = {}
        self.shapes: dict[str, torch.Size] = {}
        for group in groups:
            meta_tensors = self._convert(group, lambda key: torch.empty(shapes[key], device="meta"))
            for name, tensor in meta_tensors.items():
                self._groups[name] = group
                self.shapes[name] = tensor.shape

    @classmethod
    def in_folder(cls, skeleton: PreTrainedModel, folder: Path, with_rows: int | None = None) -> Self:
        """`with_rows` keeps only the matrices that have so many rows."""
        files = {}
        shapes = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118  It is not a mapping.
                    shape = torch.Size(file.get_slice(key).get_shape())
                    if with_rows is None or shape[:-1] == (with_rows,):
                        files[key] = path
                        shapes[key] = shape

        def read(key: str) -> Tensor:
            with safe_open(files[key], "pt") as file:
                return file.get_tensor(key)

        return cls(skeleton, shapes, read)

    def find(self, name: str) -> str | None:
        """The name under which a tensor is held: its own or, if it is tied, that of the tensor that it is tied to."""
        tied = self._skeleton.all_tied_weights_keys
        source = tied.get(name, name)
        aliases = [name, source, *(target for target in tied if tied[target] == source)]
        return next((alias for alias in aliases if alias in self._groups), None)

    def read(self, name: str) -> Tensor | None:
        """Read one tensor, in fp32 unless it holds integers. None if the files lack it."""
        alias = self.find(name)
        if alias is None:
            return None
        tensors = self._last_group  # Read once, since a checkpoint's writer thread may replace it.
        if alias not in tensors:
            tensors = self._convert(self._groups[alias], self._read_stored)
            self._last_group = tensors
        tensor = tensors[alias]
        return tensor.float() if tensor.is_floating_point() else tensor

    def _convert(self, group: _Group, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.first_name: read(group.members[0][0])}
        converter = copy.deepcopy(group.converter)
        for key, pattern in group.members:
            converter.add_tensor(group.first_name, key, pattern, read(key))
        converted = converter.convert(group.first_name, model=self._skeleton, config=self._skeleton.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


@contextmanager
def converting_for(skeleton: PreTrainedModel) -> Iterator[None]:
    """Give transformers' ZeRO 3 loader the tensors' real shapes.

    Some conversions split or transpose a stored tensor to fit the model's parameter, which ZeRO 3 has emptied.
    """
    convert = zero3_loader._apply_weight_conversions_to_state_dict
    zero3_loader._apply_weight_conversions_to_state_dict = lambda _, *arguments: convert(skeleton, *arguments)
    try:
        yield
    finally:
        zero3_loader._apply_weight_conversions_to_state_dict = convert


class Publisher:
    """Turns tensors in memory into what `save_pretrained` would write."""

    def __init__(self, skeleton: PreTrainedModel, source: StoredWeights | None) -> None:
        """Tensors get the names and shapes that the `source` has or, without one, their model family's defaults."""
        if source:
            transforms = source.transforms
        else:
            usual = get_model_conversion_mapping(skeleton, add_legacy=False)
            transforms = [transform for transform in usual if not isinstance(transform, PrefixChange)]
        self._source = source
        self._skeleton = copy.copy(skeleton)
        self._skeleton._weight_conversions = transforms
        reverse = [transform.reverse_transform() for transform in reversed(transforms)]
        self._converters = [transform for transform in reverse if isinstance(transform, WeightConverter)]

    def groups(self, names: Iterable[str]) -> list[list[str]]:
        """Sort the names into groups that must be converted together."""
        groups = defaultdict(list)
        for name in sorted(names):
            groups[apply_converters(name, self._converters)[0]].append(name)
        return list(groups.values())

    def convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert some whole groups. Tied tensors are saved once, under the name that the source has them by."""
        if self._source:
            tensors = {self._source.find(name) or name: tensor for name, tensor in tensors.items()}
        converted = revert_weight_conversion(self._skeleton, tensors)
        return {name: tensor.contiguous() for name, tensor in converted.items()}

    def shapes(self, shapes: Shapes) -> dict[str, torch.Size]:
        tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        return {name: tensor.shape for name, tensor in self.convert(tensors).items()}


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. A folder may have others, such as a copy in its publisher's format."""
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return [folder / SAFE_WEIGHTS_NAME]
    if (folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        weight_map = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"]
        return [folder / name for name in sorted(set(weight_map.values()))]
    return []


def persistent_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a state dict, such as a router's bias."""
    buffers = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                buffers[name] = buffer
    return buffers


def load_back_faults(skeleton: PreTrainedModel, shapes: Shapes) -> list[str]:
    """Describe each tensor that would be missing, unexpected or misshapen if files of these shapes were loaded."""
    loaded = StoredWeights(skeleton, shapes, lambda key: torch.empty(shapes[key], device="meta"))
    expected = skeleton.state_dict()
    unexpected = [*loaded.unexpected, *(loaded.shapes.keys() - expected.keys())]
    faults = [f"`{key}` would be unexpected" for key in unexpected]
    for name, tensor in expected.items():
        alias = loaded.find(name)
        if alias is None:
            faults.append(f"`{name}` would be missing")
        elif loaded.shapes[alias] != tensor.shape:
            faults.append(f"`{name}` would be {list(loaded.shapes[alias])} and not {list(tensor.shape)}")
    return faults


def _group_stored_names(
    skeleton: PreTrainedModel, transforms: list[WeightTransform], keys: Iterable[str]
) -> tuple[list[_Group], list[str]]:
    """Return the groups, and the stored names that the model has no place for."""
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected = skeleton.state_dict()
    groups: dict[str, _Group] = {}
    unexpected = []
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, expected)
        if name not in expected and key in expected:
            name = key
            pattern = None
        if name not in expected:
            unexpected.append(key)
            continue
        group = groups.setdefault(name, _Group(name, by_pattern.get(pattern)))
        group.members.append((key, pattern))
    return list(groups.values()), unexpected
