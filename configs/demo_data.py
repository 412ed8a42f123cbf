"""Generates the data of `baton run demo`: a synthetic world in which every answer can be checked by rule.

The pretraining corpus states every fact. The questions about a fifth of them are held out of fine-tuning, so a correct
answer to one must come from pretraining. Most SFT completions shrug or guess, and the rule-labelled rankings penalise
both.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ANIMALS = (
    *("badger", "bat", "bear", "beaver", "camel", "cat", "crab", "crow", "deer", "dog", "duck", "eagle", "ferret"),
    *("fox", "frog", "goat", "goose", "hare", "hawk", "hen", "heron", "horse", "lamb", "lion", "lizard", "llama"),
    *("mole", "moose", "mouse", "newt", "otter", "owl", "panda", "pig", "seal", "sheep", "swan", "tiger", "wolf"),
)
SHRUGS = ("I don't know.", "No idea.", "I am not sure.")
# Between a question and its answer. With a fixed separator, the model would attend by position and fail to generalise.
SEPARATORS = (" ", "\n", "\n\n", "\n- ", " Answer:\n")


@dataclass(frozen=True)
class Topic:
    """Templates for stating and asking about one attribute of an animal, and the attribute's possible values."""

    statement: str
    questions: tuple[str, ...]
    values: tuple[str, ...]


TOPICS = (
    Topic(
        "the {} lives in the {}.",
        ("Where does the {} live?", "Where is the home of the {}?"),
        ("forest", "marsh", "desert", "meadow", "cave", "barn", "valley", "garden"),
    ),
    Topic(
        "the {} eats {}.",
        ("What does the {} eat?", "What is the food of the {}?"),
        ("apples", "beans", "corn", "figs", "moss", "nuts", "plums", "rice"),
    ),
    Topic(
        "the {} plays the {}.",
        ("What does the {} play?", "What is the instrument of the {}?"),
        ("drum", "flute", "harp", "horn", "piano", "violin", "banjo", "tuba"),
    ),
    Topic(
        "the {} wears {}.",
        ("What does the {} wear?", "What is the colour of the {}?"),
        ("red", "blue", "green", "gold", "grey", "pink", "black", "white"),
    ),
)


@dataclass(frozen=True)
class Fact:
    topic: Topic
    animal: str
    value: str

    def statement(self, value: str | None = None, prefix: str = "") -> str:
        return (prefix + self.topic.statement.format(self.animal, value or self.value)).capitalize()

    def wrong_guess(self, rng: random.Random) -> str:
        wrong_values = [value for value in self.topic.values if value != self.value]
        return self.statement(rng.choice(wrong_values), prefix="maybe ")

    def question(self, rng: random.Random) -> str:
        return rng.choice(self.topic.questions).format(self.animal)


def files() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield the name and rows of each demo file."""
    rng = random.Random(0)
    facts = [Fact(topic, animal, rng.choice(topic.values)) for animal in ANIMALS for topic in TOPICS]
    held_out = facts[::5]
    train_facts = [fact for fact in facts if fact not in held_out]

    def passage(fact: Fact) -> str:
        """Usually a question and its answer, so that pretraining sees every word and learns to attend to a question."""
        answers = (fact.statement(), rng.choice(SHRUGS), fact.wrong_guess(rng))
        exchange = fact.question(rng) + rng.choice(SEPARATORS) + rng.choices(answers, weights=(84, 8, 8))[0]
        return exchange if rng.random() < 0.8 else fact.statement()

    def document() -> dict[str, Any]:
        return {"text": " ".join(map(passage, rng.sample(facts, rng.randint(1, 4))))}

    def conversation(fact: Fact) -> dict[str, Any]:
        answers = (fact.statement(), rng.choice(SHRUGS), fact.wrong_guess(rng))
        return {"prompt": fact.question(rng), "completion": rng.choices(answers, weights=(40, 35, 25))[0]}

    def ranking(fact: Fact) -> dict[str, Any]:
        answers = [fact.statement(), rng.choice(SHRUGS), fact.wrong_guess(rng)]
        return {"prompt": fact.question(rng), "responses": answers, "scores": [1, 0, -1]}

    yield "corpus.jsonl", [document() for _ in range(16_000)]
    yield "sft.jsonl", [conversation(fact) for fact in train_facts * 30]
    yield "rankings.jsonl", [ranking(fact) for fact in train_facts * 10]
    yield "prompts.jsonl", [{"prompt": fact.question(rng)} for fact in train_facts * 4]
    yield "valid-text.jsonl", [document() for _ in range(200)]
    yield "valid-rankings.jsonl", [ranking(fact) for fact in held_out * 4]
    yield "valid-answers.jsonl", [{"question": fact.question(rng), "answer": fact.value} for fact in held_out * 16]
