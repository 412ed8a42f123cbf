"""Running one evaluation on all ranks."""

from functools import partial

from pipeline.data.account import MAX_BAD_ROWS, Account
from pipeline.data.examples import read_examples
from pipeline.evaluation import answers, rankings, text
from pipeline.evaluation.catalogue import Evaluation
from pipeline.evaluation.subject import Subject
from pipeline.recipe.sources import files_of
from pipeline.store.results import Result

_MODULES = {"text": text, "rankings": rankings, "answers": answers}


def evaluate(evaluation: Evaluation, subject: Subject) -> Result:
    module = _MODULES[evaluation.name]
    encode, account = partial(module.encode, subject), Account()
    examples = read_examples(files_of(evaluation.data), evaluation.method.layout, encode, account, subject.world)
    account.check(MAX_BAD_ROWS)
    metrics = module.measure(subject, examples, **evaluation.options)
    return Result(
        metrics={f"{evaluation.name}.{key}": value for key, value in metrics.items()}, account=account.as_json()
    )
