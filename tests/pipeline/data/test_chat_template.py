import json
from datetime import datetime
from functools import cache
from itertools import compress, groupby
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken
from transformers.utils import chat_template_utils

from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE, PLAIN_CHAT_TEMPLATE
from pipeline.data.rows import Conversation, Prompt, Ranking, is_trained, message_text
from pipeline.data.sequences import encode_completions, encode_conversation, encode_prompt, encode_ranking
from pipeline.data.stats import Dropped
from pipeline.data.tokenizer import ChatTokenizer
from tests.support.stock import turns
from tests.support.templates import CALL, LAST_SYSTEM, PLAIN, SYSTEM, TEMPLATES, TOOL_TURNS, TOOLS, template_tokenizer

THINKING = "<think>\nCount on from two.\n</think>\n\nIt is four."
CASES = {
    "plain": Conversation(PLAIN),
    "system": Conversation([SYSTEM, *PLAIN]),
    "untrained": Conversation([PLAIN[0], PLAIN[1] | {"train": False}, *PLAIN[2:]]),
    "reasoning": Conversation(
        [PLAIN[0], PLAIN[1] | {"reasoning_content": "Count on."}, PLAIN[2], PLAIN[3] | {"reasoning_content": "Triple."}]
    ),
    "tools": Conversation(TOOL_TURNS, tools=TOOLS),
}
MUST_KEEP = {
    **dict.fromkeys(("qwen3", "qwen3_5_think", "qwen3_5_nothink", "gptoss", "glm4moe"), CASES.keys()),
    **dict.fromkeys(("nemotron_3_nano", "nemotron_3_super", "own"), CASES.keys()),
    **dict.fromkeys(("qwen2_5", "llama3_1"), CASES.keys() - {"reasoning"}),
}
# Qwen3.5's template for small models closes the think block in the prompt unless it is told otherwise.
ARGS = {"qwen3_5_nothink": {"enable_thinking": True}}


@cache
def chat_of(name):
    return ChatTokenizer(
        *template_tokenizer({"own": "{# <|assistant|><|user|> #}" + DEFAULT_CHAT_TEMPLATE}.get(name, name))
    )


def replies(chat, row):
    """The ids before each run of trained tokens, and the run's."""
    for sequence in chat.with_loss_mask(row.messages, args=row.template_args)[0]:
        for trained, positions in groupby(range(len(sequence.ids)), sequence.loss_mask.__getitem__):
            if trained:
                start, *rest = positions
                yield sequence.ids[:start], sequence.ids[start : start + 1 + len(rest)]


def texts(chat, row):
    return [tuple(chat.decode(ids, skip_special_tokens=False) for ids in pair) for pair in replies(chat, row)]


def generation_prompts(chat, messages, args):
    """What transformers gives, for each way to pass a call's arguments that the template takes."""
    as_string = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    for changes in ({}, {"tool_calls": [as_string]}, {"tool_calls": [as_string], "content": None}):
        try:
            given = [message | changes if "tool_calls" in message else message for message in messages]
            yield chat.tokenizer.apply_chat_template(given, add_generation_prompt=True, **args)["input_ids"]
        except Exception:
            continue


def check_rule(chat, row):
    trained = [index for index, message in enumerate(row.messages) if is_trained(message)]
    found, seen = list(replies(chat, row)), ""
    for index, (prompt, completion) in zip(trained, found, strict=True):
        assert prompt in generation_prompts(chat, row.messages[:index], row.template_args)
        assert [token in chat.stop_ids for token in completion] == [False] * (len(completion) - 1) + [True]
        message, text = row.messages[index], chat.decode(completion)
        parts = [message["content"], message.get("reasoning_content", ""), "Leith" * ("tool_calls" in message)]
        assert all(text.count(part) == 1 for part in parts if part)
        assert not any(other["content"] in text for other in row.messages[:index] if other["content"])
        assert '\\"port\\"' not in text
        assert not (chat.decode(prompt).rstrip().endswith("</think>") and "</think>" in text)
        seen += chat.decode(prompt) + text
    assert all(message["content"] in seen for message in row.messages)
    assert not row.tools or "Times of high water" in seen


@pytest.mark.parametrize("name", ["own", *TEMPLATES])
def test_every_template_follows_the_rule_or_drops_the_row_with_a_reason(name, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2026, 1, 1)))
    reasons = {}
    for case, row in CASES.items():
        try:
            check_rule(
                chat_of(name), Conversation(row.messages, tools=row.tools, chat_template_kwargs=ARGS.get(name, {}))
            )
        except Dropped as reason:
            reasons[case] = str(reason)
    assert all(reason.startswith("the chat template") for reason in reasons.values())
    assert not reasons.keys() & MUST_KEEP.get(name, ()), reasons


def test_batons_template_renders_plain_chats_as_the_plain_one_and_whole_messages_as_their_text():
    render = chat_of("own").tokenizer.apply_chat_template
    plain = [SYSTEM, *PLAIN, TOOL_TURNS[2]]
    assert render(plain, tokenize=False) == render(plain, tokenize=False, chat_template=PLAIN_CHAT_TEMPLATE)
    whole = PLAIN[1] | {"reasoning_content": "Hm é", "tool_calls": [CALL, CALL]}
    assert render([whole], tokenize=False) == f"<|assistant|>{message_text(whole)}<|end|>"


def test_a_conversation_is_one_sequence_unless_the_template_rewrites_its_history():
    counts = {name: len(encode_conversation(chat_of(name), 999, CASES["plain"])[0]) for name in ("qwen2_5", "qwen3")}
    assert counts == {"qwen2_5": 1, "qwen3": 2}


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "glm4moe", "qwen3_5_think", "qwen2_5", "own"])
@pytest.mark.parametrize("reply", [THINKING, "Hello there."])
def test_a_think_block_in_the_content_is_trained_and_a_reply_without_one_is_kept(name, reply):
    [(prompt, completion)] = texts(chat_of(name), Conversation(turns("Two plus two?", reply)))
    assert all(part in completion for part in (("Count on from two.", "It is four.") if reply == THINKING else [reply]))
    assert (prompt + completion).count("<think>") == (prompt + completion).count("</think>") <= 1


def test_a_think_block_becomes_the_templates_own_form_of_reasoning():
    [(_, completion)] = texts(chat_of("gptoss"), Conversation(turns("Two plus two?", THINKING)))
    assert completion.startswith("<|channel|>analysis<|message|>Count on from two.<|end|>")
    assert completion.endswith("<|channel|>final<|message|>It is four.<|return|>")


def test_no_token_spans_the_end_of_the_prompt():
    chat = chat_of("qwen3_5_think")
    [(prompt, completion)] = replies(chat, Conversation(turns("Hi", "Hello.")))
    assert chat.decode(prompt[-1:]) == chat.decode(completion[:1]) == "\n"
    assert len(chat.text("\n\n")) == 1


def pair_texts(chat, encode, ranking):
    rows = encode(chat, 999, ranking)[0].rows
    return [(chat.decode(row.ids.tolist()), chat.decode(row.ids[row.loss_positions + 1].tolist())) for row in rows]


def test_pairs_keep_reasoning_that_the_template_cuts():
    chat = chat_of("deepseek_r1_distill")
    ranking = Ranking(turns("Two plus two?"), [THINKING, "<think>\nJust guess.\n</think>\n\nFive."], [1, 0])
    scored = [chat.decode(row.ids.tolist()) for row in encode_ranking(chat, 999, ranking)[0].rows]
    trained = [text for _, text in pair_texts(chat, encode_completions, ranking)]
    for chosen, rejected in (scored, trained):
        assert "Count on from two." in chosen
        assert "Just guess." in rejected


def test_a_system_prompt_that_only_generation_shows_is_kept():
    chat = chat_of(LAST_SYSTEM)
    check_rule(chat, CASES["system"])
    ranking = Ranking([SYSTEM, PLAIN[0]], ["Arr, four.", "It is four."], [1, 0])
    assert [text for _, text in pair_texts(chat, encode_completions, ranking)] == [" Arr, four.", " It is four."]
    assert all("pirate" in chat.decode(row.ids.tolist()) for row in encode_ranking(chat, 999, ranking)[0].rows)


def test_a_reward_model_is_given_what_transformers_gives():
    chat = chat_of("qwen3")
    assert chat.conversation(PLAIN) == chat.tokenizer.apply_chat_template(PLAIN)["input_ids"]


def test_a_tool_call_is_in_the_templates_own_form():
    (_, call), (prompt, _) = texts(chat_of("qwen2_5"), CASES["tools"])
    assert call == '<tool_call>\n{"name": "tide", "arguments": {"port": "Leith"}}\n</tool_call><|im_end|>'
    assert "<tool_response>\n14:05\n</tool_response>" in prompt


@pytest.mark.parametrize(
    ("name", "row", "reason"),
    [
        ("phi3_5", CASES["tools"], "the tools"),
        ("phi3_5", Conversation(TOOL_TURNS), "a tool call"),
        ("phi3_5", Conversation([*turns("When?", "I will look."), *TOOL_TURNS[2:]]), "a tool's result"),
        ("qwen2_5", CASES["reasoning"], "the reasoning"),
        ("llama3_1", Conversation([PLAIN[0], TOOL_TURNS[1] | {"content": "Looking."}]), "the text beside a tool call"),
        ("gptoss", Conversation([PLAIN[0], TOOL_TURNS[1] | {"tool_calls": [CALL, CALL]}]), "a tool call"),
    ],
)
def test_what_a_template_leaves_out_is_named(name, row, reason):
    with pytest.raises(Dropped, match=f"the chat template leaves out {reason}$"):
        encode_conversation(chat_of(name), 9999, row)


def test_a_prompt_whose_tool_result_would_vanish_is_dropped():
    with pytest.raises(Dropped, match="a tool's result"):
        encode_prompt(chat_of("phi3_5"), Prompt([*turns("When?", "I will look."), TOOL_TURNS[2]]), 999)


@pytest.mark.parametrize(
    ("name", "stops"), [("glm4moe", ["<|observation|>", "<|user|>"]), ("gptoss", ["<|call|>", "<|return|>"])]
)
def test_a_call_and_an_answer_end_in_the_stop_token_that_belongs_to_each(name, stops):
    ends = [completion[-1] for _, completion in replies(chat_of(name), CASES["tools"])]
    assert chat_of(name).tokenizer.convert_ids_to_tokens(ends) == stops


def test_a_template_with_no_stop_token_gets_eos():
    chat = chat_of("{% for m in messages %}{{ m.content + '\n' }}{% endfor %}")
    assert [completion for _, completion in texts(chat, CASES["plain"])] == ["It is four.\n</s>", "Twelve.\n</s>"]


def test_chat_template_kwargs_reach_the_template_but_cannot_replace_it():
    row = Conversation(PLAIN[:2], chat_template_kwargs={"enable_thinking": False})
    [(prompt, completion)] = texts(chat_of("qwen3"), row)
    assert (prompt[-19:], completion) == ("<think>\n\n</think>\n\n", "It is four.<|im_end|>")
    with pytest.raises(Dropped, match="cannot set `chat_template`"):
        texts(chat_of("qwen3"), Conversation(PLAIN, chat_template_kwargs={"chat_template": "{{ 7 * 7 }}"}))


@pytest.mark.parametrize("reply", [CASES["reasoning"].messages[1], PLAIN[1] | {"content": THINKING}])
def test_reasoning_is_not_trained_after_a_prompt_that_switches_it_off(reply):
    with pytest.raises(Dropped, match="the reasoning, unless `enable_thinking` is true"):
        texts(chat_of("qwen3_5_nothink"), Conversation([PLAIN[0], reply]))


def test_special_tokens_in_tools_reasoning_and_arguments_stay_text():
    chat, end = chat_of("qwen3"), "<|im_end|>"
    call = CALL | {"function": {"name": "tide", "arguments": {end: end}}}
    messages = [PLAIN[0], {"role": "assistant", "content": "", "reasoning_content": end, "tool_calls": [call]}]
    tools = [{"type": "function", "function": {"name": "tide", "description": end}}]
    [sequence], _ = chat.with_loss_mask(messages, args={"tools": tools})
    assert sequence.ids.count(chat.stop_ids[0]) == 3
    assert chat.decode(list(compress(sequence.ids, sequence.loss_mask))).count(end) == 3


@pytest.mark.parametrize(("name", "trained"), [("own", ["Welcome.", "It is four."]), ("qwen2_5", ["It is four."])])
def test_an_opening_greeting_is_trained_if_the_template_has_a_prompt_for_it(name, trained):
    row = Conversation([{"role": "assistant", "content": "Welcome."}, *PLAIN[:2]])
    assert [chat_of(name).decode(completion) for _, completion in replies(chat_of(name), row)] == trained


def test_a_tokenizer_with_a_separate_template_for_tools_keeps_tool_calls():
    tokenizer, _ = template_tokenizer("qwen2_5")
    tokenizer.chat_template = {"default": TEMPLATES["qwen2"].read_text(), "tool_use": tokenizer.chat_template}
    check_rule(ChatTokenizer(tokenizer), CASES["tools"])


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
@pytest.mark.parametrize("reply", [THINKING, "Hello there."])
def test_think_tags_may_be_special_tokens(name, reply):
    tokenizer, _ = template_tokenizer(name)
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in ("<think>", "</think>")], special_tokens=True)
    row = Conversation(turns("Two plus two?", reply))
    assert texts(ChatTokenizer(tokenizer), row) == texts(chat_of(name), row)


def test_a_reply_that_mentions_a_think_tag_gets_one_think_block():
    [(_, completion)] = texts(chat_of("nemotron_3_nano"), Conversation(turns("How?", "Use <think> tags.")))
    assert completion == "</think>Use <think> tags.<|im_end|>"
