import re
import sys

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from stages.tokenize import tokenizer as tokenizer_module
from stages.tokenize.tokenizer import train_tokenizer

PARTS = [*" \t\n\r\x1c\x85\xa0\u3000\u200b", "  ", "'s", "'", "a", "it", "é", "中", "1", "!", "<|endoftext|>"]
TEXTS = st.lists(st.sampled_from(PARTS) | st.characters(exclude_categories=["Cs"]), max_size=30).map("".join)
DTYPE = np.dtype("<u2")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its merges join every kind of part with every other, wherever the pattern lets them meet."""
    chance = np.random.default_rng(0)
    texts = ("".join(chance.choice(PARTS, 50)) for _ in range(500))
    train_tokenizer(texts, 1500).save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder / "tokenizer.json"


def plain_ids(path, text):
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.encode_special_tokens = True
    return tokenizer.encode(text, add_special_tokens=False).ids


@given(TEXTS)
@example("a\t  it \n\n it!\x1c! 's  ")
def test_word_by_word_gives_the_tokenizers_own_ids(path, text):
    assert tokenizer_module.encodes_word_by_word(Tokenizer.from_file(str(path)))
    assert np.frombuffer(tokenizer_module.encoder(path, DTYPE)(text), DTYPE).tolist() == plain_ids(path, text)


def test_white_space_is_what_the_tokenizer_takes_for_it_in_all_of_unicode():
    everything = "".join(chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000)
    theirs = pre_tokenizers.Split(Regex(r"\S+"), "removed").pre_tokenize_str(everything)
    assert "".join(piece for piece, _ in theirs) == "".join(re.findall(f"[{tokenizer_module.SPACE}]", everything))


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["a it"]),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Strip()),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
    ],
)
def test_a_tokenizer_that_sees_across_words_is_given_the_whole_text(path, tmp_path, change):
    change(tokenizer := Tokenizer.from_file(str(path)))
    tokenizer.save(str(changed := tmp_path / "tokenizer.json"))
    assert np.frombuffer(tokenizer_module.encoder(changed, DTYPE)("a it\nit"), DTYPE).tolist() == plain_ids(
        changed, "a it\nit"
    )


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_CACHED_WORDS", 2)
    words = tokenizer_module._WordCache(str.encode)
    assert [words[word] for word in ("x" * 100, "a", "b", "c")] == [b"x" * 100, b"a", b"b", b"c"]
    assert list(words) == ["a", "b"]
