import html
import json
from urllib.parse import quote

import pytest

from pipeline.core.errors import UsageError, one_line
from pipeline.core.secrets import MASK, redact, redacted, without_credentials

KEY = 'Zq7/k+"9=&wX3rT5yU1iO0pLm'


@pytest.mark.parametrize("variable", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "BATON_JUDGE_KEY", "WANDB_API_KEY"])
@pytest.mark.parametrize(
    "echo",
    [
        KEY,
        KEY[:20],
        json.dumps(KEY)[1:-1].replace("/", "\\/").replace("+", "\\u002B"),
        json.dumps(json.dumps(KEY))[3:-3],
        quote(KEY, safe=""),
        quote(quote(KEY, safe="")),
        html.escape(KEY),
    ],
)
def test_a_key_from_the_environment_is_hidden_however_a_server_echoes_it(monkeypatch, variable, echo):
    monkeypatch.setenv(variable, KEY)
    assert str(UsageError(f"HTTP 401: {echo} is wrong")) == f"HTTP 401: {MASK} is wrong"


def test_a_message_is_redacted_before_it_is_cut(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    assert one_line(ValueError("x" * 292 + KEY)).endswith(MASK)


def test_the_path_of_a_key_file_hides_no_other_path(monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/home/alice/projects/gcp.json")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "/k7MDENG/bPxRfiCY9EXAMPLE")
    path = "/home/alice/projects/chat/sft.jsonl"
    assert redacted({"data": path}) == {"data": path}
    assert redact(f"{path} /k7MDENG/bPxRfiCY9EXAMPLE") == f"{path} {MASK}"


def test_a_proxys_password_is_hidden_also_in_its_header(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://me:open%20sesame@proxy:3128")
    assert redact("open sesame, Basic bWU6b3BlbiBzZXNhbWU=") == f"{MASK}, Basic {MASK}"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss/word@host/a.jsonl", "https://***@host/a.jsonl"),
        ("https://token@host/a.jsonl", "https://***@host/a.jsonl"),
        ("sftp://me:word@host:22/a", "sftp://***@host:22/a"),
        ("https://host/a?X-Amz-Signature=abc&download=true", "https://host/a?X-Amz-Signature=***&download=true"),
        ("https://host/a?abcdef", "https://host/a?***"),
        ("http://host:8000/a@b", None),
        ("hf://datasets/me/mine@main/part-?.jsonl", None),
        ("abfs://container@account/a", None),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(url, shown):
    assert redact(f"Cannot read '{url}'.") == f"Cannot read '{shown or url}'."
    assert redacted(redacted([url])) == [shown or url]


@pytest.mark.parametrize(
    "credentials",
    [
        {"args": {"model_init_kwargs": {"token": "abc"}}},
        {"token": "t0ken-value"},
        {"hub_token": "abc", "apiKey": "abc", "db_password": "abc"},
        {"headers": {"Authorization": "Bearer abc", "X-Api-Key": "abc"}},
    ],
)
def test_credentials_are_hidden_and_count_in_no_fingerprint(credentials):
    assert not any(value in str(redacted(credentials)) for value in ("abc", "t0ken"))
    assert without_credentials({"lr": 1} | credentials) == {"lr": 1}


def test_what_may_be_a_setting_is_hidden_and_still_counts_in_the_fingerprint():
    settings = {"password": "banana", "judge_key": "Xy12-ab34", "url": "https://host/v1?policy=banana"}
    assert set(redacted(settings).values()) == {MASK, "https://host/v1?policy=***"}
    assert without_credentials(settings) == settings
    assert without_credentials("https://me:word@host/a?model=b&se=2030&sig=abc") == "https://host/a?model=b"


@pytest.mark.parametrize(
    "settings",
    [
        *({"token": word} for word in ("CORRECT", "▁Answer", "nevertheless", "Therefore,", "LABEL_10")),
        {"target_password": "swordfish", "hidden_secret": "gold", "keep_secret": "always"},
        {"cookie": "oatmeal", "authorization": "granted"},
    ],
)
def test_a_word_under_a_name_that_a_credential_may_have_counts_in_the_fingerprint(settings):
    assert without_credentials(settings) == settings


def test_ordinary_settings_are_no_secrets(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    settings = {"max_tokens": 8, "pad_token": "[PAD]", "eos_token": "EndOfText1", "token": "<think>", "name": "EMPTY"}
    settings |= {"answer_key": "solution_v2", "key_variable": "MY_KEY", "reward": {"rules.py:secret": 1}, "empty": {}}
    assert redacted(settings) == without_credentials(settings) == settings
