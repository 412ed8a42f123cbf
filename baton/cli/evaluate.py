"""Commands that measure models, and show what was measured."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from baton.cli.console import out, print_json, say, table, tell
from baton.cli.options import JsonOption, ModelArgument, PrecisionOption, StoreOption
from baton.formatting import with_intervals

Files = list[str] | None


def eval(
    model: ModelArgument,
    text: Annotated[Files, Option(metavar="FILE", help="Documents: bits per byte and perplexity.")] = None,
    last_word: Annotated[Files, Option(metavar="FILE", help="Passages whose last word is to be predicted.")] = None,
    choices: Annotated[Files, Option(metavar="FILE", help="Multiple choice: `query`, `choices`, `gold`.")] = None,
    answers: Annotated[Files, Option(metavar="FILE", help="Questions with known answers.")] = None,
    rankings: Annotated[Files, Option(metavar="FILE", help="Ranked responses, for a reward model.")] = None,
    prompts: Annotated[Files, Option(metavar="FILE", help="Prompts: reward, KL, win rate, length, diversity.")] = None,
    memorisation: Annotated[bool, Option("--memorisation", help="How often the corpus is continued verbatim.")] = False,
    overlap: Annotated[bool, Option("--overlap", help="How much of these files is in the corpus.")] = False,
    benchmarks: Annotated[
        Files, Option("--benchmark", metavar="TASK", help="Of lm-evaluation-harness: a name or a YAML file.")
    ] = None,
    limit: Annotated[int | None, Option(help="Take only so many rows of each set.")] = None,
    stride: Annotated[int | None, Option(help="Of the window over --text. By default its whole length.")] = None,
    answer_cue: Annotated[str | None, Option(help="Follows each query. By default a line that says `Answer:`.")] = None,
    temperature: Annotated[float | None, Option(help="By default 0 for --answers, and 1 for --prompts.")] = None,
    max_new_tokens: Annotated[int | None, Option("--max-new-tokens", "--max-tokens", help="By default 256.")] = None,
    judge: Annotated[str | None, Option(help="A reward model, a classifier, or a function file.py:name.")] = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="What KL is measured from.")] = None,
    versus: Annotated[str | None, Option(metavar="MODEL", help="What the win rate is over.")] = None,
    corpus: Annotated[Files, Option(metavar="FILE", help="By default what the model was pretrained on.")] = None,
    shots: Annotated[int | None, Option(help="Worked examples before each of a benchmark's questions.")] = None,
    precision: PrecisionOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model. Rates come with 95% confidence intervals, and results are kept in the store.

    Example: baton eval openai-community/gpt2 --text wiki.txt --choices arc.jsonl
    """
    wanted = {key: value for key, value in locals().items() if key not in ("model", "precision", "store", "as_json")}
    from jobs.evaluate import evaluate_model
    from pipeline.store import Store

    metrics = evaluate_model(model, wanted, Store.at(store), precision, say)
    if as_json:
        print_json(metrics)
    else:
        out.print(table(("metric", "value (95% interval)"), with_intervals(metrics, digits=4).items()))


def report(
    runs: Annotated[
        list[str] | None,
        Argument(help="NAME for its latest run, NAME:TAG, NAME/RUN or an artifact. Several are compared."),
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("report.html"),
    prompt: Annotated[Files, Option(metavar="TEXT", help="For every model to answer. May be repeated.")] = None,
    samples: Annotated[int, Option(min=0, help="Or so many of the recipe's prompts. Zero loads no model.")] = 6,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page on a run, finished or not, or on several. It needs no network.

    Example: baton report demo -o demo.html
    """
    from baton.report.page import write_report
    from pipeline.store import Store

    write_report(Store.at(store), runs or [], output, prompt or [], samples, say)
    if as_json:
        print_json({"path": str(output.absolute())})
    else:
        tell(str(output.absolute()))
