"""Folders, patterns, compression and archives."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd
from support import refusal, sentences, write_jsonl

TEXTS = sentences(60)
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
PACK = {"gz": gzip.compress, "zst": zstd.compress, "bz2": bz2.compress, "xz": lzma.compress}


def tar(members, mode="w"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


@pytest.mark.parametrize("suffix", PACK)
def test_compressed_files_also_joined_end_to_end(read, suffix):
    content = PACK[suffix](LINES[:1000]) + PACK[suffix](LINES[1000:])
    assert read(f"in.jsonl.{suffix}", content) == TEXTS
    assert read(f"in.csv.{suffix}", PACK[suffix](b"text,n\na,1\n")) == ["a"]


@pytest.mark.parametrize("suffix", PACK)
@pytest.mark.parametrize("keep", [0, 0.5, 0.999])
def test_a_truncated_stream_is_never_a_short_success(read, suffix, keep):
    whole = PACK[suffix](LINES)
    message = refusal(read, f"in.jsonl.{suffix}", whole[: int(len(whole) * keep)], on_error="skip")
    assert "cut short or damaged" in message


@pytest.mark.medium
def test_gzip_with_a_member_for_each_record_as_crawls_have(read):
    """Enough of them for headers and checksums to lie across the reader's buffers."""
    texts, out = [f"text {n}" for n in range(12_000)], io.BytesIO()
    for text in texts:
        with gzip.GzipFile(f"{text}{'-' * 60}", "wb", 1, out, mtime=0) as member:
            member.write(json.dumps({"text": text}).encode() + b"\n")
    assert read("in.jsonl.gz", out.getvalue() + bytes(512)) == texts


@pytest.mark.parametrize("at", [40, -6, -2])
def test_an_altered_gzip_is_refused(read, at):
    content = bytearray(gzip.compress(LINES))
    content[at] ^= 0x10
    assert "cut short or damaged" in refusal(read, "in.jsonl.gz", bytes(content), on_error="skip")


def test_a_misleading_or_missing_suffix(read):
    assert read("in.jsonl", gzip.compress(LINES)) == read("in.jsonl.gz", LINES) == TEXTS
    assert read("download", LINES) == TEXTS
    assert "--format" in refusal(read, "notes", "text,n\na,1\n")
    assert read("notes", format="csv") == ["a"]


@pytest.mark.parametrize(
    ("name", "pack"), [("in.tar", tar), ("in.tgz", lambda m: tar(m, "w:gz")), ("in.zip", zipped)]
)
def test_archives(read, name, pack):
    pq.write_table(pa.table({"text": ["from parquet"]}), "p.parquet")
    with open("p.parquet", "rb") as file:
        members = {"a.jsonl.zst": zstd.compress(LINES), "b/c.txt": b"c", "d.parquet": file.read()}
    extras = {"e.png": b"x", "__MACOSX/._c.txt": b"\0", "README.md": b"about"}
    assert read(name, pack(members | extras)) == [*TEXTS, "c", "from parquet"]
    assert set(read.report["passed_over"]) == {f"{name}/{extra}" for extra in extras}


def test_a_bad_record_in_an_archive_has_its_member(read):
    content = tar({"x/a.jsonl": LINES + b"{\n"})
    assert refusal(read, "in.jsonl.tar", content).startswith("in.jsonl.tar/x/a.jsonl, line 61: ")


@pytest.mark.parametrize("keep", [513, 1024, 1100, 1536, 2048])
def test_a_tar_cut_anywhere_is_refused(read, keep):
    content = tar({"a.txt": b"first", "b.txt": b"second"})[:keep]
    assert "cut short" in refusal(read, "in.tar", content, on_error="skip")


def test_a_truncated_zip_is_refused(read):
    assert "cut short" in refusal(read, "in.zip", zipped({"a.jsonl": LINES})[:-30])


def test_archives_nest_only_so_deep(read):
    content = zipped({"a.txt": "a"})
    assert read("in.zip", content := zipped({"b.zip": zipped({"c.zip": content})})) == ["a"]
    assert "3 deep at most" in refusal(read, "in.zip", zipped({"d.zip": content}))


@pytest.mark.parametrize(
    ("name", "opening"),
    [("jsonl", b'{"text": "'), ("json", b'[{"text": "'), ("csv", b'text,n\n"'), ("txt", b"")],
)
def test_a_bomb_is_refused_at_the_limit(read, name, opening):
    """It unpacks to 64 GB: getting to the end would take minutes."""
    bomb = zstd.compress(opening) + zstd.compress(b"a" * (1 << 24)) * 4096
    tracemalloc.start()
    try:
        message = refusal(read, f"in.{name}.zst", bomb, max_record_size="2MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "limit of 2 MB" in message
    assert "--max-record-size" in message
    assert peak < 40e6


def test_a_text_with_nowhere_to_cut_is_refused_until_the_limit_is_raised(read):
    texts = ["a", "acgt" * 20_000]
    write_jsonl("in.jsonl", texts)
    assert "line 2: the text runs for over 65,536" in refusal(
        read, "in.jsonl", max_record_size="1MB"
    )
    assert read("in.jsonl", max_record_size="1MB", on_error="skip") == ["a"]
    assert read("in.jsonl", max_record_size="8MB") == texts


def test_order_is_by_argument_then_by_path(read):
    for name in ("z", "d/b", "d/a/z", "d/a", "d/B"):
        write_jsonl(f"{name}.jsonl", [name])
    assert read(["z.jsonl", "d"]) == ["z", "d/B", "d/a", "d/a/z", "d/b"]
    assert read("**/z.jsonl") == ["d/a/z", "z"]


def test_what_is_passed_over_is_reported(read):
    write_jsonl("d/a.jsonl", ["a"])
    for name in ("photo.png", ".hidden.jsonl", "README.md", ".ipynb_checkpoints/a.jsonl"):
        write_jsonl(f"d/{name}", ["no"])
    os.symlink("nowhere", "d/broken.jsonl")
    os.symlink("..", "d/.ipynb_checkpoints/up")
    os.symlink(".", "d/loop")
    assert read(["d", "d/a.jsonl"]) == ["a"]
    assert {path[2:] for path in read.report["passed_over"]} == set(os.listdir("d"))


def test_a_corpus_inside_its_input_is_not_input(read):
    write_jsonl("d/a.jsonl", ["a"])
    assert read("d", out="d/corpus") == read("d", out="d/corpus") == ["a"]


def test_many_small_files_share_a_chunk(read):
    os.mkdir("d")
    for i, text in enumerate(texts := sentences(2000)):
        with open(f"d/{i:04}.txt", "w") as file:
            file.write(text)
    assert read("d") == texts
    assert read.report["chunks"] == 1


def test_inputs_that_are_not_there(read):
    write_jsonl("train.jsonl", ["a"])
    os.mkdir("empty")
    os.mkfifo("pipe")
    assert "Did you mean train.jsonl?" in refusal(read, "trian.jsonl")
    assert "No file matches *.csv" in refusal(read, "*.csv")
    assert "empty holds no file that can be read" in refusal(read, "empty")
    assert "pipe is a pipe" in refusal(read, "pipe")
    assert not os.path.exists("corpus")


def test_an_empty_corpus_is_an_error(read):
    assert "It holds no record" in refusal(read, "in.jsonl", "\n")
    assert "(2 empty)" in refusal(read, "in.jsonl", '{"text": ""}\n{"text": null}')
    message = refusal(read, "in.jsonl", '{"a": "x"}', text_key="b", on_error="skip")
    assert "there is no field b. The fields are a" in message


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_damage_in_a_later_stream_is_noticed(read, suffix):
    first, second = PACK[suffix](LINES), bytearray(PACK[suffix](LINES))
    second[40] ^= 0xFF
    assert "damaged" in refusal(read, f"in.jsonl.{suffix}", first + second, on_error="skip")


def test_padding_between_xz_streams(read):
    assert read("in.jsonl.xz", (lzma.compress(LINES) + bytes(4)) * 2) == TEXTS * 2


@pytest.mark.parametrize("rest", [tar({"b.txt": b"b"}), bytes(2 << 20)], ids=["tar", "zeros"])
def test_a_tar_with_more_after_its_end_is_refused(read, rest):
    assert "more follows its end" in refusal(read, "in.tar", tar({"a.txt": b"a"}) + rest)


def test_text_that_happens_to_spell_tars_signature(read):
    assert read("in.txt", text := "x" * 255 + " gustar mucho la comida.") == [text]


def test_a_name_that_is_not_utf8(read):
    assert read(name := os.fsdecode(b"d/ba\xfe.txt"), "a") == read(os.path.dirname(name)) == ["a"]


def test_a_pattern_does_not_match_the_corpus_itself(read):
    write_jsonl("d/a.jsonl", ["a", ""])
    assert read("d/**/*.jsonl", out="d/corpus") == read("d/**/*.jsonl", out="d/corpus") == ["a"]
