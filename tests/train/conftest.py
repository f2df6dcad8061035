import pytest
from support import prepare, prose, write_jsonl


@pytest.fixture(scope="session")
def little(tmp_path_factory, bpe):
    """So few rows that a short run crosses the end of an epoch several times."""
    folder = tmp_path_factory.mktemp("little")
    texts = [text[:700] for text in prose()[:16]]
    return prepare(write_jsonl(folder / "in.jsonl", texts), bpe, folder / "corpus").path


@pytest.fixture(scope="session")
def odd(tmp_path_factory, prose_file, bpe):
    """A vocabulary of 601, which does not divide among ranks."""
    return prepare(prose_file, bpe, tmp_path_factory.mktemp("odd"), add_token="<|sep|>").path
