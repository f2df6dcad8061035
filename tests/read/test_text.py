import pytest
from support import refusal

BOOK = "One\ntwo\u2028\x85two\n\n \n\nThree\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("unit", "documents"),
    [
        ("auto", [BOOK.rstrip()]),
        ("paragraph", ["One\ntwo\u2028\x85two", "Three"]),
        ("line", ["One", "two\u2028\x85two", "Three"]),
    ],
)
def test_a_document_per_file_paragraph_or_line(read, small_reads, unit, documents, newline):
    assert (
        read("in.txt", ("\n" + BOOK + "  \n").replace("\n", newline), document_per=unit)
        == documents
    )


def test_a_separator(read, small_reads):
    assert read("in.md", "a\n\nb\n<|end|>\nc<|end|>\n", separator="<|end|>") == ["a\n\nb", "c"]
    assert read("in.md", "a - b\r\n-\r\nc", separator="\\n-\\n") == ["a - b", "c"]


def test_a_bad_byte_in_a_paragraph_has_its_line(read):
    message = refusal(read, "in.txt", b"a\n\n\n\nb\xfe\n", document_per="paragraph")
    assert message.startswith("in.txt, line 5: the text is not UTF-8")


def test_half_a_pair_in_utf16_is_replaced_and_counted(read):
    assert read("in.txt", "a\ud83d b".encode("utf-16", "surrogatepass")) == ["a\ufffd b"]
    assert read.report["noticed"] == {"lone-surrogate": 1}


def test_a_byte_that_the_named_encoding_lacks_is_a_bad_record(read):
    options = {"encoding": "cp1254", "document_per": "line", "on_error": "skip"}
    assert read("in.txt", b"\xfd\n\x81\n", **options) == ["ı"]
    assert read.report["skipped"] == {"invalid-encoding": 1}


def test_fasta(read, small_reads):
    content = ";note\n>sp|1 First one\r\nMKV\r\nLAA\r\n\r\n>sp|2\nGG\n"
    assert read("in.fasta", content) == ["MKVLAA", "GG"]
    assert read("in.fasta", template="{description}:{sequence}") == ["First one:MKVLAA", ":GG"]


def test_the_shared_proteins(read, shared):
    path = shared / "samples" / "proteins.fasta"
    sequences = read(path, engine="auto")
    assert len(sequences) == 1513
    assert "".join(sequences) == "".join(x for x in path.read_text().split("\n") if x[:1] != ">")
