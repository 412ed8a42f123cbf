"""Published chat templates, which come with TRL, on small tokenizers; and conversations that exercise them."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from tests.support.stock import stock_model, turns

TEMPLATES = {path.stem: path for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))}
# Like Mistral 7B v0.3's: the system prompt is written only into a user turn that ends the conversation.
LAST_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
_SPECIAL = re.compile(r"<\|[\w./]+\|?>|<\w+\|>|<\uff5c[^<>\s'\"]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Times of high water", "parameters": PORT}}]
CALL = {"id": "call00042", "type": "function", "function": {"name": "tide", "arguments": {"port": "Leith"}}}
TOOL_TURNS = [
    {"role": "user", "content": "When is high water?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "14:05", "tool_call_id": "call00042", "name": "tide"},
    {"role": "assistant", "content": "Just after two."},
]
PLAIN = turns("Two plus two?", "It is four.", "And times three?", "Twelve.")
SYSTEM = {"role": "system", "content": "Answer as a pirate."}


def template_tokenizer(name):
    """A byte-level tokenizer that merges runs of newlines, as published ones do, and the ids that it stops at."""
    source = TEMPLATES[name].read_text() if name in TEMPLATES else name
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = decoders.ByteLevel()
    special, alphabet = ["<s>", "</s>", *dict.fromkeys(_SPECIAL.findall(source))], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(["\n\n", " T", "user", "assistant"], trainer)
    bpe.add_tokens(["<think>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=source)
    # GLM has no end-of-turn token. Its generation config stops at the tokens that begin the next turn.
    return tokenizer, tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"] if name[:3] == "glm" else [])


def template_model(folder, name, **changes):
    tokenizer, stop_ids = template_tokenizer(name)
    stock_model(folder, tokenizer=tokenizer, **{"max_position_embeddings": 2048} | changes)
    GenerationConfig(eos_token_id=[tokenizer.eos_token_id, *stop_ids]).save_pretrained(folder)
    return folder
