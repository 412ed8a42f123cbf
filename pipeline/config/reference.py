"""The `reference` key: the frozen model that a policy is kept close to."""

from collections.abc import Mapping

from pipeline.config.inputs import InputSpec
from pipeline.config.stage import FineTuningConfig
from pipeline.config.values import ModelReference


class ReferenceConfig(FineTuningConfig):
    """The base config of a stage that measures its policy against a reference model."""

    unfingerprinted = FineTuningConfig.unfingerprinted | {"reference"}

    reference: ModelReference | None = None
    """The model that the KL, or DPO's log-ratio, is measured from. Defaults to `from`."""

    @property
    def needs_reference(self) -> bool:
        return True

    @property
    def reference_role(self) -> str | None:
        """None if no reference is loaded. A LoRA policy without its adapter is the starting model."""
        has_own_weights = bool(self.reference) or not self.lora
        return "reference" if self.needs_reference and has_own_weights else None

    def needs(self) -> dict[str, InputSpec]:
        needs = FineTuningConfig.needs(self)
        if self.reference:
            needs["reference"] = InputSpec(self.reference, ("base", "chat"))
        return needs

    def usable_placeholders(self) -> Mapping[str, str]:
        if self.reference:
            return {**self.placeholders, "reference": "reference"}
        return self.placeholders
