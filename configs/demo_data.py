"""The data of `baton run demo`: a made-up world in which every answer can be checked by rule.

The corpus has every fact. A fifth of the questions about them are kept out of all training, so a right answer to one
of those draws on pretraining. The SFT replies mostly shrug or guess, and the rule-labelled rankings punish both.
"""

import json
import random
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ANIMALS = (
    *("badger", "bat", "bear", "beaver", "camel", "cat", "crab", "crow", "deer", "dog", "duck", "eagle", "ferret"),
    *("fox", "frog", "goat", "goose", "hare", "hawk", "hen", "heron", "horse", "lamb", "lion", "lizard", "llama"),
    *("mole", "moose", "mouse", "newt", "otter", "owl", "panda", "pig", "seal", "sheep", "swan", "tiger", "wolf"),
)
SHRUGS = ("I don't know.", "No idea.", "I am not sure.")
# Between a question and its answer. Were it always one token, the model would look back by counting, and miss.
GAPS = (" ", "\n", "\n\n", "\n- ", " Answer:\n")


@dataclass(frozen=True)
class Topic:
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

    def told(self, value: str | None = None, opening: str = "") -> str:
        return (opening + self.topic.statement.format(self.animal, value or self.value)).capitalize()

    def guessed(self, chance: random.Random) -> str:
        return self.told(chance.choice([value for value in self.topic.values if value != self.value]), "maybe ")

    def asked(self, chance: random.Random) -> str:
        return chance.choice(self.topic.questions).format(self.animal)


def files() -> Iterator[tuple[str, list[dict[str, Any]]]]:
    chance = random.Random(0)
    facts = [Fact(topic, animal, chance.choice(topic.values)) for animal in ANIMALS for topic in TOPICS]
    held_out = facts[::5]
    taught = [fact for fact in facts if fact not in held_out]

    def passage(fact: Fact) -> str:
        """Mostly a question and its answer. Pretraining must learn to look back at a question, and meet every word."""
        replies = (fact.told(), chance.choice(SHRUGS), fact.guessed(chance))
        talk = fact.asked(chance) + chance.choice(GAPS) + chance.choices(replies, weights=(84, 8, 8))[0]
        return talk if chance.random() < 0.8 else fact.told()

    def document() -> dict[str, Any]:
        return {"text": " ".join(map(passage, chance.sample(facts, chance.randint(1, 4))))}

    def conversation(fact: Fact) -> dict[str, Any]:
        replies = (fact.told(), chance.choice(SHRUGS), fact.guessed(chance))
        return {"prompt": fact.asked(chance), "completion": chance.choices(replies, weights=(40, 35, 25))[0]}

    def ranking(fact: Fact) -> dict[str, Any]:
        replies = [fact.told(), chance.choice(SHRUGS), fact.guessed(chance)]
        return {"prompt": fact.asked(chance), "responses": replies, "scores": [1, 0, -1]}

    yield "corpus.jsonl", [document() for _ in range(16_000)]
    yield "sft.jsonl", [conversation(fact) for fact in taught * 30]
    yield "rankings.jsonl", [ranking(fact) for fact in taught * 10]
    yield "prompts.jsonl", [{"prompt": fact.asked(chance)} for fact in taught * 4]
    yield "valid-text.jsonl", [document() for _ in range(200)]
    yield "valid-rankings.jsonl", [ranking(fact) for fact in held_out * 4]
    yield "valid-answers.jsonl", [{"question": fact.asked(chance), "answer": fact.value} for fact in held_out * 16]


def write_demo_data(folder: Path) -> None:
    """The same bytes every time. Another run may be reading them, so each file is swapped in whole."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files():
        text, path = "".join(json.dumps(row) + "\n" for row in rows), folder / name
        if not path.exists() or path.read_text() != text:
            draft = folder / f".{uuid.uuid4().hex}"
            draft.write_text(text)
            draft.replace(path)
