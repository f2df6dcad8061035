import pytest
from support import prepare, prose, write_jsonl


@pytest.fixture(scope="session")
def little(tmp_path_factory, bpe):
    """So few rows that a short run crosses the end of an epoch several times."""
    folder = tmp_path_factory.mktemp("little")
    texts = [text[:700] for text in prose()[:16]]
    return prepare(write_jsonl(folder / "in.jsonl", texts), bpe, folder / "corpus").path
