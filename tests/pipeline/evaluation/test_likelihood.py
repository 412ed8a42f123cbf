"""Text, last words, multiple choice and benchmarks, against plain transformers and lm-evaluation-harness."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import UsageError
from pipeline.evaluation.context import EvalModel
from pipeline.models.spec import ModelSpec
from tests.support.command import here_json
from tests.support.small import write_rows
from tests.support.stock import stock_model, stock_tokenizer

WORDS = ["fox", "the forest", "where does it live?", "naïve", "lives"]
QUESTIONS = [
    {"query": f"Question: {WORDS[row % 5]} {row}", "choices": (WORDS * 2)[row % 4 :][: 2 + row % 3], "gold": row % 2}
    for row in range(30)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (tokenizer := stock_tokenizer()).backend_tokenizer.post_processor = None  # Like GPT-2's, it adds no BOS.
    stock_model(folder := tmp_path_factory.mktemp("model"), tokenizer=tokenizer, max_position_embeddings=64)
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


@pytest.fixture
def measured(folder, tmp_path):
    def measure(option, rows, *more):
        return here_json("eval", folder, option, write_rows(tmp_path / "rows.jsonl", rows), *more, "--store", tmp_path)

    return measure


def logprobs(model, ids, last):
    """Of the last so many tokens."""
    return model(torch.tensor([ids[:-1]])).logits[0, -last:].log_softmax(-1)[range(last), ids[-last:]]


@pytest.mark.parametrize("stride", [64, 24])
def test_every_token_of_a_text_is_scored_once(measured, stock, stride):
    (tokenizer, model), texts, scored = stock, ["The fox eats figs. " * 30, "naïve café"], []
    for text in texts:
        ids, done = [tokenizer.eos_token_id, *tokenizer.encode(text)], 1
        for start in range(0, len(ids), stride):
            if new := min(start + 65, len(ids)) - done:
                scored += logprobs(model, ids[start : start + 65], new).tolist()
                done += new
    metrics = measured("--text", [{"text": text} for text in texts], "--stride", stride)
    assert metrics["text.bits_per_byte"] == pytest.approx(-sum(scored) / math.log(2) / (570 + 12), rel=1e-5)
    assert metrics["text.perplexity"] == pytest.approx(math.exp(-sum(scored) / len(scored)), rel=1e-4)


def test_a_last_word_is_right_only_when_each_of_its_tokens_is_the_likeliest(trained, tmp_path):
    folder = here_json("show", "small/pretrain", store=trained)["path"]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    words = [token for token in range(len(tokenizer)) if tokenizer.decode(token)[0] == " " != tokenizer.decode(token)]
    model.lm_head.weight.data[words] *= 8  # So that what it would say next is a word.
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    context = "The fox lives in the"
    word = tokenizer.decode(model(**tokenizer(context, return_tensors="pt")).logits[0, -1].argmax())
    texts = [context + word, context + word + "~", context + " ~", "alone"]
    metrics = here_json(
        "eval",
        tmp_path,
        "--last-word",
        write_rows(tmp_path / "l.jsonl", [{"text": t} for t in texts]),
        "--store",
        tmp_path,
    )
    given = len(tokenizer.encode(context))
    nats = -sum(logprobs(model, ids := tokenizer.encode(text), len(ids) - given).sum().item() for text in texts[:3])
    assert metrics["last_word.accuracy"] == pytest.approx(1 / 3)
    assert metrics["last_word.perplexity"] == pytest.approx(math.exp(nats / 3), rel=1e-3)


def task(tmp_path, name, rows, metrics, **fields):
    data = {"dataset_path": "json", "test_split": "test", "metric_list": [{"metric": each} for each in metrics]}
    files = {"data_files": {"test": str(write_rows(tmp_path / f"{name}.jsonl", rows))}, "cache_dir": str(tmp_path)}
    (path := tmp_path / f"{name}.yaml").write_text(yaml.dump({"task": name, "dataset_kwargs": files, **data, **fields}))
    return path


@pytest.mark.slow
def test_scores_agree_with_lm_evaluation_harness_on_local_tasks(measured, folder, stock, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    texts = [{"text": f"the fox {word} lives in the forest {word}"} for word in WORDS]
    tokenizer, model = stock
    said = model.generate(**tokenizer("the fox", return_tensors="pt"), max_new_tokens=3)[0, -3:]
    prompts = [{"text": "the fox", "answer": tokenizer.decode(said)}, {"text": "where", "answer": "no"}]
    asking = {"doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"}
    finish_reason = {"doc_to_text": "{{text.rsplit(' ', 1)[0]}}", "doc_to_target": "{{' ' + text.rsplit(' ', 1)[1]}}"}
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    writing = {
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["~~"], "max_gen_toks": 3},
    }
    tasks = [
        task(tmp_path, "quiz", QUESTIONS, ["acc", "acc_norm"], output_type="multiple_choice", **asking),
        task(tmp_path, "ends", texts, ["acc", "perplexity"], output_type="loglikelihood", **finish_reason),
        task(tmp_path, "prose", texts, ["bits_per_byte"], **rolling),
        task(tmp_path, "said", prompts, ["exact_match"], output_type="generate_until", **writing),
    ]
    for path in tasks[3:]:  # Its default would fetch the metric from the Hub.
        path.write_text(
            path.read_text().replace("exact_match", "exact_match\n  aggregation: mean\n  higher_is_better: true")
        )
    theirs = lm_eval.simple_evaluate(
        HFLM(model, tokenizer=tokenizer, prefix_token_id=tokenizer.eos_token_id),
        tasks=[path.stem for path in tasks],
        task_manager=TaskManager(include_path=str(tmp_path), include_defaults=False),
        bootstrap_iters=0,
    )["results"]
    prose = tmp_path / "prose.jsonl"
    through = [each for path in tasks for each in ("--benchmark", path)]
    ours = measured("--choices", QUESTIONS, "--text", prose, "--last-word", prose, *through)
    pairs = {
        "choices.accuracy": "quiz.acc",
        "choices.accuracy_norm": "quiz.acc_norm",
        "last_word.perplexity": "ends.perplexity",
        "text.bits_per_byte": "prose.bits_per_byte",
        "benchmarks.said.exact_match": "said.exact_match",
    }
    for own, named in pairs.items():
        name, metric = named.split(".")
        assert [ours[own], ours[f"benchmarks.{named}"]] == pytest.approx([theirs[name][f"{metric},none"]] * 2, rel=1e-4)
    assert ours["choices.accuracy"] != ours["choices.accuracy_norm"]
    assert ours["benchmarks.said.exact_match"] == 0.5


def test_each_harness_request_has_its_own_limit_and_stop_strings(folder, stock):
    from pipeline.evaluation.harness import BatonLM

    tokenizer, model = stock
    ids = tokenizer("the fox", return_tensors="pt").input_ids
    greedy = model.generate(ids, do_sample=False, max_new_tokens=9)[0, ids.shape[1] :]
    three, five, nine = (tokenizer.decode(greedy[:limit]) for limit in (3, 5, 9))
    options = [
        {"max_gen_toks": 3},
        {"max_new_tokens": 5},
        {"max_gen_toks": 9},
        {"max_gen_toks": 9, "until": [nine[-2:]]},
    ]
    harness = BatonLM(EvalModel(ModelSpec(folder, "base"), ProcessGroup(), torch.float32))
    completions = harness.generate_until([SimpleNamespace(args=("the fox", each)) for each in options])
    assert completions == [three, five, nine, nine.partition(nine[-2:])[0]]


@pytest.mark.parametrize(
    "written",
    [
        lambda row: row | {"gold": "AB"[row["gold"]]},
        lambda row: row | {"choices": json.dumps(row["choices"]), "gold": str(row["gold"])},
        lambda row: {"question": row["query"] + "\nAnswer:", "options": row["choices"], "answer": row["gold"]},
        lambda row: {
            "question": row["query"],
            "choices": {"text": row["choices"], "label": list("1234")},
            "answerKey": str(row["gold"] + 1),
        },
    ],
)
def test_choices_may_be_written_as_common_sets_have_them(measured, written):
    assert measured("--choices", list(map(written, QUESTIONS))) == measured("--choices", QUESTIONS)


@pytest.mark.parametrize(
    ("option", "row", "more", "message"),
    [
        (
            "--choices",
            QUESTIONS[0] | {"gold": 2},
            (),
            r"line 1: `gold` should number one of the 2 choices, counting from 0",
        ),
        ("--choices", {"query": "1 + 0?", "choices": ["1", "2"], "answer": "1"}, (), "text or its number"),
        ("--choices", {"text": "a b"}, (), "`query`, `choices` and `gold`"),
        ("--text", {"text": "a b"}, ("--stride", 65), "skip tokens"),
        ("--text", {"text": "a b"}, ("--memorisation",), "needs a corpus"),
        ("--text", {"text": "a b"}, ("--judge", "any"), "needs `--prompts`"),
        ("--rankings", {"prompt": "a", "chosen": "b", "rejected": "c"}, (), "`rankings` needs a reward model"),
    ],
)
def test_what_cannot_be_measured_is_refused(measured, option, row, more, message):
    with pytest.raises(UsageError, match=message):
        measured(option, [row], *more)
