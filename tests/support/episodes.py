"""Episodes whose turns are scripted, on a small tokenizer with a real chat template."""

import json
from textwrap import dedent

from pipeline.config.tools import ToolsConfig
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.rows import Prompt
from pipeline.episodes.runner import Episode, EpisodeRunner
from pipeline.episodes.toolbox import Toolbox
from pipeline.generation.sampling import SamplingParams
from pipeline.generation.text import encode_chat
from pipeline.models.spec import ModelSpec
from pipeline.store import Store
from pipeline.store.inputs import find_input
from tests.support.scripted import ScriptedGenerator
from tests.support.templates import template_tokenizer

SHOP = '''
class Shop:
    def reset(self, item="fig", **row):
        self.asked = []
        return f" It is a {item}."

    def price(self, item: str) -> int:
        """Price an item.

        Args:
            item: Its name.
        """
        self.asked.append(item)
        return {"fig": 7, "nut": 9}[item]

    def get_reward(self):
        return len(self.asked)
'''


def spec_with(template, folder):
    """`template` is `baton`, or the name of one of TRL's."""
    tokenizer, stop_ids = template_tokenizer("" if template == "baton" else template)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.eos_token_id, *stop_ids]}))
    return ModelSpec(folder, "chat", template=DEFAULT_CHAT_TEMPLATE)


def toolbox_of(folder, source, environment=None, tools=(), **keys):
    file = folder / "code.py"
    file.write_text(dedent(source))
    keys |= {"environment": environment and f"{file}:{environment}", "tools": [f"{file}:{name}" for name in tools]}
    config = ToolsConfig.model_validate(keys)
    store = Store(folder / "store")
    return Toolbox.load(config, {role: find_input(name, store) for role, name in config.tool_inputs().items()})


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def turn_of(request):
    return request.key[-1] if "turn" in request.key else 0


def character_ids(chat, text):
    """A finished turn, with a token for each character, which is not how the tokenizer would split it."""
    return [*(token for character in text for token in chat.text(character)), chat.stop_ids[0]]


def prepare(spec, toolbox, *scripts, columns=None, max_new_tokens=400, max_length=4000, burst=16):
    """Return a runner, its generator, and an episode for each script, which lists the texts or ids of its turns."""

    def script(request):
        turn = scripts[request.key[0]][turn_of(request)]
        return character_ids(spec.chat, turn) if isinstance(turn, str) else turn

    generator = ScriptedGenerator(script, spec.stop_ids, burst)
    runner = EpisodeRunner(generator, spec, toolbox, SamplingParams(), max_new_tokens, max_length)
    row = toolbox.with_tools(Prompt([{"role": "user", "content": "How much?"}], columns or {}))
    prompt = encode_chat(spec, row.prompt, args=row.template_args)
    return runner, generator, [Episode(row, prompt, (index,)) for index in range(len(scripts))]


def play(spec, toolbox, turns, **options):
    """Return one episode's trajectory, and the requests that it made."""
    runner, generator, episodes = prepare(spec, toolbox, turns, **options)
    return runner.run(episodes)[0], generator.requests


def results_of(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]
