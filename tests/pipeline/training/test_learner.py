import numpy as np
import pytest
import torch

from pipeline.config.resources import Resources
from pipeline.config.schedule import Schedule
from pipeline.core.distributed import ProcessGroup
from pipeline.data.sequences import TokenSequence
from pipeline.models.spec import ModelSpec
from pipeline.training.context import StageContext
from pipeline.training.learner import build_learner
from pipeline.training.muon import orthogonalise
from pipeline.training.setup import DataProfile
from pipeline.training.sharding import gather
from stages.sft.config import SFTConfig
from tests.support.grids import exhaustive
from tests.support.ranks import on_ranks
from tests.support.small import cross_entropy_of, distance
from tests.support.stock import stock_model

ROWS = [TokenSequence.for_lm(np.random.default_rng(n).integers(3, 250, n + 1)) for n in (2, 200, 7, 31)]


def after_updates(pg, folder, optimizer, resources, rows, updates=2):
    """Every parameter's weights and state, and the last update's metrics."""
    config = SFTConfig.model_construct(optimizer=optimizer, lr=0.01, weight_decay=0.1)
    context = StageContext(config, 0, {}, [], Resources(precision="fp32", **resources), pg)
    learner = build_learner(context, ModelSpec(folder, "chat"), DataProfile(200, 240, updates))
    for _ in range(updates):
        metrics = learner.update(cross_entropy_of(learner, rows))
    del metrics["padding_share"]
    optimizer = learner.engine.optimizer
    held = {f"{slot} {p.name}": optimizer.sharded(p, v) for p, views in optimizer.shards() for slot, v in views.items()}
    wholes = gather(list(held.values()), [0] * len(held), pg)
    return dict(zip(held, wholes, strict=pg.is_main)), {key: float(value) for key, value in metrics.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    stock_model(folder := tmp_path_factory.mktemp("model"), "qwen3")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 1), (3, 1), *exhaustive((1, 2), (2, 1))])
def test_targets_of_2_and_200_tokens_give_one_gradient_however_they_are_split(folder, ranks, micro_batch):
    """With three ranks, one has no row. After one update, Adam's first moment is a multiple of the gradient."""
    expected, metrics = after_updates(ProcessGroup(), folder, "adamw", {"engine": "torch"}, ROWS[:2], 1)
    resources = {"zero": 2, "micro_batch": micro_batch}
    ours, our_metrics = on_ranks(ranks, after_updates, folder, "adamw", resources, ROWS[:2], 1)[0]
    assert our_metrics == pytest.approx(metrics, rel=1e-5)
    for name in (name for name in expected if name.startswith("exp_avg ")):
        torch.testing.assert_close(ours[name], expected[name], atol=1e-7, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(("ranks", "micro_batch"), [(3, 1), *exhaustive((1, 4), (1, 1), (2, 2), (2, 1))])
def test_muon_makes_one_update_whatever_the_layout(folder, zero, ranks, micro_batch):
    expected, _ = after_updates(ProcessGroup(), folder, "muon", {"engine": "torch"}, ROWS)
    ours, _ = on_ranks(ranks, after_updates, folder, "muon", {"zero": zero, "micro_batch": micro_batch}, ROWS)[0]
    assert distance(ours, expected) < 2e-6


def gradient_in_bf16(pg, folder, resources, copies):
    """The gradient of `copies` micro-batches that are all the same, by Adam's first moment."""
    config = SFTConfig.model_construct(lr=0.01, max_grad_norm=1e9)
    context = StageContext(config, 0, {}, [], Resources(precision="bf16", micro_batch=1, **resources), pg)
    learner = build_learner(context, ModelSpec(folder, "chat"), DataProfile(8, 8, 1))
    learner.update(cross_entropy_of(learner, ROWS[2:3] * copies))
    return torch.cat([views["exp_avg"] for _, views in learner.engine.optimizer.shards()])


@pytest.mark.slow
@pytest.mark.parametrize(
    "resources",
    [
        {"zero": 1, "offload_optimizer": False},
        {"zero": 2, "offload_optimizer": True},
        *exhaustive({"engine": "torch"}, {"zero": 1, "offload_optimizer": True}),
        *exhaustive({"zero": 2, "offload_optimizer": False}),
        *exhaustive({"zero": 3, "offload_optimizer": False}, {"zero": 3, "offload_optimizer": True}),
    ],
)
def test_gradients_accumulate_in_fp32(folder, resources):
    """In bf16, this sum is off by several percent."""
    [once], [many] = (on_ranks(1, gradient_in_bf16, folder, resources, copies) for copies in (1, 128))
    assert (many - once).norm() < 1e-5 * once.norm()


def test_muon_follows_torchs_and_is_given_clipped_gradients(tmp_path):
    model = stock_model(tmp_path, "qwen3")
    hidden = {name: p for name, p in model.named_parameters() if p.ndim == 2 and ".layers." in name}
    before = {name: p.detach().clone() for name, p in hidden.items()}
    muon = torch.optim.Muon(hidden.values(), lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    rest = [p for name, p in model.named_parameters() if name not in hidden]
    adamw, ids = torch.optim.AdamW(rest, 0.01, (0.9, 0.95), weight_decay=0), torch.tensor(ROWS[1].ids)[None]
    for _ in range(2):
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        muon.step()
        adamw.step()

    ours, _ = after_updates(ProcessGroup(), tmp_path, "muon", {"engine": "torch"}, ROWS[1:2])
    moved = distance(before, {name: p.detach() for name, p in hidden.items()})
    # torch orthogonalises in bf16, which is all that is left between them.
    assert (
        distance({name: ours[f"weights {name}"] for name in hidden}, {n: p.detach() for n, p in hidden.items()})
        < moved / 20
    )
    for name, parameter in hidden.items():
        torch.testing.assert_close(
            ours[f"momentum {name}"], muon.state[parameter]["momentum_buffer"], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("shape", [(2, 16, 40), (1, 40, 16)])
def test_orthogonalising_takes_every_singular_value_near_one(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape, generator=torch.Generator().manual_seed(0))))
    assert 0.6 < values.min() < values.max() < 1.25


def test_the_schedule_warms_up_holds_and_decays():
    assert [Schedule(8, 2, 0.375).at(step) for step in range(1, 9)] == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert Schedule(8, 2, 0.375).last_undecayed == 5
