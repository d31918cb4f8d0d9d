from functools import cache

import pytest

from modelyard.chat.encoder import ChatEncoder
from tests import tiny
from tests.chat.families import real_template, write_bert, write_for_template, write_sentencepiece


@pytest.fixture(scope="package")
def folder_of(tmp_path_factory):
    """A tokenizer's folder, by the name of its family or of a real template."""

    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name in ("legacy", "first", "unigram"):
            return write_sentencepiece(folder, name, real_template("mistral"))
        if name == "bert":
            return write_bert(folder)
        if name in ("chatml", "bare"):
            return tiny.write_tokenizer(folder, tiny.CHATML if name == "chatml" else None)
        return write_for_template(folder, real_template(name))

    return write


@pytest.fixture(scope="package")
def encoder_of(folder_of):
    """Shared between tests, and its notes with it."""
    return cache(lambda name: ChatEncoder.load(folder_of(name)))
