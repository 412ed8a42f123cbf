"""The mixture that pretraining draws from its corpus's sources."""

import json

import numpy as np
import pytest

from jobs.plan.plan import make_plan
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.data.sampler import PhasedSampler
from pipeline.store import Store
from stages.pretrain.task import Pretraining
from tests.support.command import here, here_json
from tests.support.corpus import settings, sources
from tests.support.resuming import assert_same_bits, run_until_step
from tests.support.small import copy_of, run_here, small_recipe, snapshot

ANNEALED = "[{web: 3, books: 1}, {at: decay, weights: {books: 1}}]"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def recipe(data, tmp_path):
    paths = sources(
        tmp_path, web=[f"{'a' * 60}{n:03d}" for n in range(900)], books=[f"{'b' * 60}{n:03d}" for n in range(100)]
    )

    def make(*overrides, weights=(None, None)):
        listed = [{"source": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
        tokenize = settings(data=listed, vocab_size=263, shard_bytes=10**4, held_out=0.05, deduplicate=True)
        pretrain = ("steps=10", "batch_size=20", "decay=0.4", *overrides)
        return small_recipe(
            data,
            tokenize,
            *(each if each[:5] in ("seed=", "name=") else f"stages.pretrain.{each}" for each in pretrain),
        ).until("pretrain")

    return make


@pytest.fixture
def shares(monkeypatch):
    """The share of `books` in each step's batch."""
    seen, step = [], Pretraining.step

    def recording(task, number):
        seen.append(np.mean([task.setup.train.sources[shard] for shard, _ in task.read_batch(number)[0]]))
        return step(task, number)

    monkeypatch.setattr(Pretraining, "step", recording)
    return seen


def test_sources_are_pooled_or_weighted_and_neither_a_weight_nor_the_seed_tokenizes_again(recipe, store, shares):
    run_here(recipe(), store)
    assert np.mean(shares) == pytest.approx(0.1, abs=0.07)
    stages = run_here(recipe("seed=1", weights=(1, 3)), store).stages
    assert (stages["tokenize"].state, shares[10:]) == ("cached", [0.75] * 10)
    assert stages["pretrain"].metrics["held_out_loss.books"] < stages["pretrain"].metrics["held_out_loss.web"]
    assert run_here(recipe("seed=1", "mixture={web: 1, books: 3}"), store).stages["pretrain"].state == "cached"


def test_a_corpus_from_another_recipe_keeps_the_names_and_weights_that_it_was_made_with(recipe, store, shares):
    run_here(recipe(weights=(1, 3)).until("tokenize"), store)
    run_here(recipe("corpus=small/tokenize:v1", "mixture={at: 50%, weights: {web: 1}}"), store)
    assert shares == [0.75] * 5 + [0] * 5


def test_a_mixture_that_differs_only_in_the_decay_branches_before_it_and_resumes_exactly(
    recipe, store, shares, tmp_path
):
    run_here(recipe().until("tokenize"), store)
    unbroken = copy_of(store, tmp_path / "unbroken")
    run_here(annealed := recipe(f"mixture={ANNEALED}"), unbroken)
    assert shares == [0.25] * 6 + [1] * 4

    run_here(recipe("name=plain", weights=(3, 1)), store)
    run_until_step(ProcessGroup(), annealed, store, "pretrain", 8)
    assert store.latest_run("small").stage("pretrain").resumed_from == 6
    assert run_here(annealed, store).stages["pretrain"].resumed_from == 8
    assert_same_bits(store, unbroken, ["pretrain"])
    earlier = recipe(f"mixture={ANNEALED.replace('decay', '5')}")
    assert run_here(earlier, store).stages["pretrain"].resumed_from is None


def test_each_source_goes_on_where_the_last_phase_left_it():
    sampler = PhasedSampler([30, 30, 40], [0, 0, 1], [(0, [1, 1]), (20, [1, 0]), (45, [5, 6])], seed=0)
    assert len({sampler[position] for position in range(100)}) == 100


def test_a_phase_after_a_pooled_start_repeats_nothing_of_a_source_before_it_has_read_it_all():
    sizes, owners = [5, 0, 9, 7] * 6, [0, 0, 0, 1] * 6
    pooled = PhasedSampler(sizes, owners, [(0, None)], seed=0)
    sampler = PhasedSampler(sizes, owners, [(0, None), (150, [0, 1]), (160, [1, 1])], seed=0)
    drawn = [sampler[position] for position in range(600)]
    assert drawn[:150] == [pooled[position] for position in range(150)]
    for source, epoch in enumerate((84, 42)):
        own = [sample for sample in drawn if owners[sample[0]] == source]
        assert [len(set(own[start : start + epoch])) for start in (0, epoch, 2 * epoch)] == [epoch] * 3
    assert all(drawn[position][0] in sampler.upcoming_shards(position) for position in range(150, 160))


def test_a_plan_gives_each_sources_epochs_and_warns_of_many(recipe, store, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(json.dumps(recipe(f"mixture={ANNEALED}", "steps=100").document))
    run_here(recipe().until("tokenize"), store)
    stage = here_json("plan", path, store=store)["stages"]["pretrain"]
    web, books = (source.tokens / 64 for source in snapshot(store, "tokenize").manifest.details.sources)
    assert stage["epochs"] == pytest.approx({"web": 900 / web, "books": 1100 / books}, rel=0.02)
    assert ["`books`" in warning for warning in stage["warnings"]] == [True]
    assert "epochs of web" in here("plan", path, "--store", tmp_path / "empty").stdout


@pytest.mark.parametrize(
    ("mixture", "message"),
    [
        ("{wbe: 1}", "no such source.*web"),
        ("{web: 0}", "a weight above 0"),
        ("[{web: 9}, {books: 1}]", "write `mixture: {web: 9, books: 1}`"),
        ("[{web: 9}, {at: 0%, weights: {books: 1}}]", "each at a step of its own"),
        ("{at: 0.8, weights: {web: 1}}", "such as 80%"),
        ("[{at: 8, weights: {web: 1}}, {at: decay, weights: {books: 1}}]", "must begin in order"),
    ],
)
def test_a_plan_refuses_a_mixture_that_cannot_be_drawn(recipe, store, mixture, message):
    with pytest.raises(UsageError, match=message):
        make_plan(recipe(f"mixture={mixture}"), store)
