"""How a published sequence classifier serves as a reward, as far as its config shows."""

from pathlib import Path

from pipeline.core.errors import UsageError
from pipeline.store.folders import has_chat_template, read_model_config
from pipeline.store.inputs import Folder, HubModel, Input

_HARMFUL_LABELS = {
    *("toxic", "toxicity", "hate", "hateful", "offensive", "abusive", "harmful", "unsafe", "nsfw", "spam"),
    *("injection", "jailbreak", "malicious", "negative", "neg", "bad", "incorrect", "rejected"),
}


def label_names(folder: Path) -> list[str]:
    """The classifier's labels in the order of its logits, with transformers' defaults."""
    config = read_model_config(folder)
    names = config.get("id2label")
    if not names:
        return [f"LABEL_{index}" for index in range(config.get("num_labels", 2))]
    return [str(names[index]) for index in sorted(names, key=int)]


def check_labels(folder: Path) -> None:
    """Reject a classifier that has too many labels to serve as a reward model."""
    count = len(label_names(folder))
    if count > 2:
        raise UsageError(f"{folder} has {count} labels, and a reward model must have one or two.")


def check_rewarded_label(name: str, folder: Path) -> None:
    """Reject a classifier whose second label, which a positive weight rewards, is the one to avoid."""
    labels = label_names(folder)
    if len(labels) == 2 and labels[1].lower() in _HARMFUL_LABELS:
        raise UsageError(
            f"{name} scores `{labels[1]}` above `{labels[0]}`, so training would reward `{labels[1]}`. "
            f"To reward `{labels[0]}`, give it a negative weight, as in `reward: {{{name}: -1}}`. "
            f"If you do want `{labels[1]}`, call the classifier from a reward function."
        )


def is_pair_model(source: Input | None) -> bool:
    """Whether this is a reward model with no chat template, which takes the prompt and the completion as a pair."""
    if not isinstance(source, Folder | HubModel) or source.product() != "reward":
        return False
    folder = source.folder(weights=False)
    return len(label_names(folder)) == 1 and not has_chat_template(folder)
