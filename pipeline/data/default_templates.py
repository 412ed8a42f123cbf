"""The chat templates and special tokens that Baton gives a tokenizer that has none."""

EOS = "<|endoftext|>"
PAD = "<|pad|>"
END_OF_TURN = "<|end|>"
TURN_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", END_OF_TURN]

DEFAULT_CHAT_TEMPLATE = (
    "{% if tools %}{{ '<|system|>You may call these tools: ' + (tools | tojson) + '<|end|>' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' }}"
    "{% if message['reasoning_content'] %}"
    r"{{ '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' }}"
    "{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    r"{{ '\n' if message['content'] or not loop.first else '' }}"
    r"{{ '<tool_call>\n' + (call['function'] | tojson) + '\n</tool_call>' }}"
    "{% endfor %}"
    "{{ '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
# How to parse that template's replies, in transformers' format.
DEFAULT_RESPONSE_TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "defaults": {"role": "assistant"},
    "fields": {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\n?<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": END_OF_TURN, "content": "text", "content_args": {"strip": False}},
    },
}
# The default template without reasoning and tools, which renders plain chats alike. A tokenized corpus is stored with
# this one, because its digest decides whether pretraining is cached. It is replaced by the full one on loading.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>' + message['content'] + '<|end|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)
# The chat template for a base model that just continues its prompt. It needs no new special tokens.
CONTINUATION_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['content'] + (eos_token if message['role'] == 'assistant' else '') }}"
    "{% endfor %}"
)
