"""Streamed text: whole characters, every space, and nothing of a stop string."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tokenizers import write_byte_level, write_llama_pieces
from unstall.formats.tokenizer_files import read_tokenizer
from unstall.text import TextStream, Tokenizer
from unstall.text.chat import ChatTemplates
from unstall.text.tokenizer import Framing


class Script:
    """A vocabulary of exactly these pieces. Those in angle brackets are special."""

    pads_with_space = False

    def __init__(self, pieces):
        self.size, self.token_bytes = len(pieces), lambda index: pieces[index].encode()
        self.special_ids = frozenset(index for index, piece in enumerate(pieces) if piece.startswith("<"))


def run(tokenizer, ids, prompt=(), stop=()):
    stream = TextStream(tokenizer, prompt, stop)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def scripted(pieces, stop):
    return run(Tokenizer(Script(pieces), Framing(), {}, ChatTemplates("", {})), range(len(pieces)), stop=stop)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return read_tokenizer(write_llama_pieces(tmp_path_factory.mktemp("llama")))


def test_a_character_split_across_tokens(llama, tmp_path):
    for tokenizer in (llama, read_tokenizer(write_byte_level(tmp_path))):
        prompt, emoji = tokenizer.encode("Hello"), tokenizer.encode("a🦙")[-4:]
        assert run(tokenizer, emoji, prompt)[0] == ["", "", "", "🦙", ""]
        assert run(tokenizer, emoji[:2], prompt)[0] == ["", "", ""]
        assert run(tokenizer, emoji[3:], prompt + emoji[:3])[0] == ["🦙", ""]


def test_the_first_space_is_kept_unless_it_begins_the_text(llama):
    words = llama.encode("big world")[1:]
    assert "".join(run(llama, words, llama.encode("Hello"))[0]) == " big world"
    assert "".join(run(llama, words, llama.encode(""))[0]) == "big world"


def test_an_id_with_no_token_gives_nothing(llama):
    assert run(llama, [llama.size + 1]) == (["", ""], False)


@pytest.mark.parametrize(
    ("pieces", "stop", "chunks", "stopped"),
    [
        (["aE", "N", "Db", "c"], ["END"], ["a", "", "", "", ""], True),
        (["aE", "N", "x"], ["END"], ["a", "", "ENx", ""], False),
        (["aE"], ["END"], ["a", "E"], False),
        (["a", "<|eot|>", "b"], ["<|eot|>"], ["a", "", "", ""], True),
        (["a\n", "<user>", ":"], ["\n<user>:"], ["a", "", "", ""], True),
        (["a\n", "<user>", "b"], ["\n<user>:"], ["a", "", "\nb", ""], False),
        (["a", "<|end|>", "b"], ["end", ">"], ["a", "", "b", ""], False),
    ],
)
def test_stop_strings(pieces, stop, chunks, stopped):
    assert scripted(pieces, stop) == (chunks, stopped)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("abé", max_size=4), max_size=10), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_the_text_does_not_depend_on_where_tokens_divide(pieces, stops):
    text = "".join(pieces)
    cuts = [
        end - len(stop)
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len, reverse=True)
        if text[:end].endswith(stop)
    ]
    chunks, stopped = scripted(pieces, stops)
    assert ("".join(chunks), stopped) == ((text[: cuts[0]], True) if cuts else (text, False))
