from itertools import compress

import pytest

from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.layouts.messages import reply_from_text
from pipeline.generation.replies import ReplyFormat
from pipeline.models.spec import ModelSpec
from tests.support.templates import CALL, PLAIN, TOOL_TURNS, TOOLS, template_model

OWN = "{# <|assistant|><|user|> #}" + DEFAULT_CHAT_TEMPLATE
THOUGHT = {"reasoning_content": "Look it up.\nThen say."}


def parsed(spec, prompt, text, tools=TOOLS, finish_reason="stop"):
    """The content, reasoning and calls, which must be the same streamed by the token as parsed whole."""
    results, ids = [], spec.chat.raw(text, add_special_tokens=False)
    for pieces in ([text], [spec.chat.decode([token], skip_special_tokens=False) for token in ids]):
        parser = ReplyFormat(spec).parser(tuple(spec.chat.raw(prompt)), tools)
        deltas = [*map(parser.feed, pieces), parser.feed("", finish_reason)]
        calls = [call["function"] for delta in deltas for call in delta.tool_calls]
        results.append(("".join(each.content for each in deltas), "".join(each.reasoning for each in deltas), calls))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "nemotron_3_nano", "qwen2_5", "llama3_1", OWN],
    ids=lambda name: name[:16],
)
def test_what_is_trained_is_parsed_back(tmp_path, name):
    spec = ModelSpec(template_model(tmp_path, name), "chat")
    for reply in (
        PLAIN[1],
        TOOL_TURNS[1],
        *([] if name in ("qwen2_5", "llama3_1") else [PLAIN[1] | THOUGHT, TOOL_TURNS[1] | THOUGHT]),
    ):
        [exchange] = spec.chat.template.exchanges([PLAIN[0], reply], {"tools": TOOLS})
        expected = reply["content"], reply.get("reasoning_content", ""), [CALL["function"]] * ("tool_calls" in reply)
        assert parsed(spec, exchange.prompt, exchange.completion.removesuffix(exchange.stop)) == expected


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe"])
def test_an_argument_that_is_written_as_xml_keeps_its_whitespace(tmp_path, name):
    spec = ModelSpec(template_model(tmp_path, name), "chat")
    function = {"name": "tide", "arguments": {"port": "    return 1\n"}}
    reply = TOOL_TURNS[1] | {"tool_calls": [CALL | {"function": function}]}
    [exchange] = spec.chat.template.exchanges([PLAIN[0], reply], {"tools": TOOLS})
    assert parsed(spec, exchange.prompt, exchange.completion.removesuffix(exchange.stop))[2] == [function]


def test_reasoning_that_the_prompt_opens_is_parsed_without_a_known_response_template(tmp_path):
    spec = ModelSpec(template_model(tmp_path, "deepseek_r1_distill"), "chat")
    assert parsed(spec, spec.chat.template.prompt(PLAIN[:1]), "Hm.\n</think>\n\nFour.", tools=[]) == (
        "Four.",
        "Hm.",
        [],
    )
    prompt, reply = spec.chat.prompt(PLAIN[:1]), spec.chat.tokenizer.encode("Maybe 4", add_special_tokens=False)
    assert ReplyFormat(spec).text(prompt, reply, []) == "<think>\nMaybe 4"
    with pytest.raises(UsageError, match="tool calls cannot be parsed"):
        ReplyFormat(spec).parser((), TOOLS)


@pytest.mark.parametrize("name", ["qwen2_5", OWN], ids=["qwen2_5", "own"])
@pytest.mark.parametrize(
    ("text", "tools", "finish_reason"),
    [
        ('Well.\n<tool_call>\n{"name": "tide", oops}\n</tool_call> So.', TOOLS, "stop"),
        ('<tool_call>\n{"name": "tide", "arguments": {"po', TOOLS, "length"),
        ('<tool_call>\n{"arguments": 3}\n</tool_call>', TOOLS, "stop"),
        ('<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>', [], "stop"),
        (" A plain reply, with a < sign and spaces.\n\n", TOOLS, "stop"),
    ],
)
def test_whatever_is_not_a_whole_call_of_a_given_tool_stays_content(tmp_path, name, text, tools, finish_reason):
    spec = ModelSpec(template_model(tmp_path, name), "chat")
    assert parsed(spec, spec.chat.template.prompt(PLAIN[:1]), text, tools, finish_reason) == (text, "", [])


def test_a_malformed_call_after_reasoning_and_a_good_call_is_not_lost(tmp_path):
    spec = ModelSpec(template_model(tmp_path, "qwen3"), "chat")
    good, bad = '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>\n', '<tool_call>\n{"name": \n</tool_call>'
    found = parsed(spec, spec.chat.template.prompt(PLAIN[:1]), f"<think>\nHm.\n</think>\n\n{good}{bad}")
    assert found == (bad, "Hm.", [{"name": "tide", "arguments": {}}])


def test_a_reply_that_mentions_a_think_tag_is_all_content(tmp_path):
    spec, text = ModelSpec(template_model(tmp_path, "qwen3"), "chat"), "Use <think> tags like so."
    assert parsed(spec, spec.chat.template.prompt(PLAIN[:1]), text) == (text, "", [])


@pytest.mark.parametrize("name", ["olmo3_think", "mistral_large_4"])
def test_reasoning_is_parsed_by_the_marks_that_the_template_writes(tmp_path, name):
    spec = ModelSpec(template_model(tmp_path, name), "chat")
    [exchange] = spec.chat.template.exchanges([PLAIN[0], PLAIN[1] | THOUGHT])
    found = parsed(spec, exchange.prompt, exchange.completion.removesuffix(exchange.stop), tools=[])
    assert found == (PLAIN[1]["content"], THOUGHT["reasoning_content"], [])


@pytest.mark.parametrize("name", ["gptoss", "qwen3"])
@pytest.mark.parametrize("reply", [PLAIN[1] | THOUGHT, TOOL_TURNS[1] | THOUGHT], ids=["answer", "call"])
def test_a_sampled_completion_is_trained_on_as_the_tokens_that_were_sampled(tmp_path, name, reply):
    spec = ModelSpec(template_model(tmp_path, name), "chat")

    def encoded(message):
        [sequence], _ = spec.chat.with_loss_mask([PLAIN[0], message], args={"tools": TOOLS})
        return sequence.ids[: sequence.loss_mask.index(True)], list(compress(sequence.ids, sequence.loss_mask))

    prompt, completion = encoded(reply)
    text = ReplyFormat(spec).text(prompt, completion[:-1], TOOLS)
    assert encoded(reply_from_text(text, TOOLS)) == (prompt, completion)
