"""The models that a stage's worker holds, and how many of their parameters it trains. This file imports no torch."""

from dataclasses import dataclass

from pipeline.config.shapes import Dimensions, Workload
from pipeline.config.stage import Lora


@dataclass(frozen=True)
class StageModels:
    """The dimensions of each model that has weights of its own."""

    policy: Dimensions
    critic: Dimensions | None = None
    reference: Dimensions | None = None  # Or a teacher.
    reward_models: tuple[Dimensions, ...] = ()
    classifiers: tuple[Dimensions, ...] = ()  # Those used as rewards. ZeRO 3 does not shard them.
    optimizer: str = "adamw"
    lora: Lora | None = None
    adapts_embeddings: bool = False  # Whether the policy's are trained beside its adapter, for a template's tokens.

    @property
    def learners(self) -> list[Dimensions]:
        return [self.policy, self.critic] if self.critic else [self.policy]

    @property
    def learner_parameters(self) -> int:
        return sum(dims.parameters for dims in self.learners)

    @property
    def frozen_parameters(self) -> int:
        """Of the frozen models that the engine loads, and so shards under ZeRO 3."""
        reference = self.reference.parameters if self.reference else 0
        return reference + sum(dims.parameters for dims in self.reward_models)

    @property
    def classifier_parameters(self) -> int:
        return sum(dims.parameters for dims in self.classifiers)

    @property
    def trained(self) -> int:
        """The trainable parameters of the policy and the critic."""
        return sum(map(self.trained_in, self.learners))

    def trained_in(self, dims: Dimensions) -> int:
        if not self.lora:
            return dims.parameters
        embeddings = dims.embedding_parameters if self.adapts_embeddings and dims is self.policy else 0
        return adapter_parameters(dims, self.lora) + embeddings

    @property
    def optimizer_bytes(self) -> int:
        """The fp32 master weights and the moments. Muon has one, but leaves the embeddings and experts to AdamW."""
        if self.optimizer == "adamw":
            return 12 * self.trained
        if self.lora:
            return 8 * self.trained + 4 * self.adapts_embeddings * self.policy.embedding_parameters
        return 8 * self.trained + 4 * sum(dims.embedding_parameters + dims.expert_parameters for dims in self.learners)

    def flops_per_token(self, workload: Workload) -> float:
        """The workload counts the passes of a reference model and a critic as if they had the policy's size."""
        length = workload.length
        policy = self.policy.forward_flops(length)
        flops = workload.passes * policy + self.reward_flops(length)
        if self.reference:
            flops += self.reference.forward_flops(length) - policy
        if self.critic:
            flops += workload.critic_passes * (self.critic.forward_flops(length) - policy)
        return flops

    def reward_flops(self, length: int) -> int:
        """For each token that is scored."""
        return sum(dims.forward_flops(length) for dims in (*self.reward_models, *self.classifiers))


def adapter_parameters(dims: Dimensions, lora: Lora) -> int:
    """Each matrix gains `rank` parameters for each of its inputs and outputs.

    The layers have Llama's names. If `targets` has another, every layer is counted.
    """
    query = dims.layers * (dims.width + dims.query_width)
    key = dims.layers * (dims.width + dims.kv_width)
    mlp = sum(dims.width + mlp_width for mlp_width in dims.dense_mlp_widths)
    gate_and_up = dims.experts * (dims.width + 2 * dims.expert_width)
    sizes_by_names = {
        ("q_proj",): query,
        ("k_proj",): key,
        ("v_proj",): key,
        ("o_proj",): query,
        # If dense layers have these two names, PEFT doubles the rank of the experts' fused stack.
        ("gate_proj",): mlp + gate_and_up if mlp and dims.has_gated_mlp else 0,
        ("up_proj",): mlp,
        ("down_proj",): mlp,
        ("experts", "gate_proj", "up_proj"): gate_and_up,
        ("experts", "down_proj"): dims.experts * (dims.width + dims.expert_width),
    }
    known = set().union(*sizes_by_names)
    targets = set(lora.targets)
    if not targets or targets - known:
        targets = known
    return lora.rank * sum(size for names, size in sizes_by_names.items() if targets.intersection(names))
