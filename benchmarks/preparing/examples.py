"""`examples.py TEXT`: templates and chats, whole process and cold, beside datasets.map."""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.harness import (
    GPT2,
    cold_medians,
    prepare,
    program,
    row,
    run,
    scratch,
    table,
    texts_in,
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATENTS = ("--template", "{title}<|sep|>{text}<|sep|>{claims}", "--train-on", "claims")


def passages(text: Path, size: int) -> Iterator[str]:
    for document in texts_in(text):
        yield from re.findall(rf"(?s)\S.{{0,{size}}}\S*", document)


def write(path: str, text: Path, size: int, count: int, shape: object) -> None:
    parts = passages(text, size)
    with open(path, "w", encoding="utf-8") as file:
        while file.tell() < 100e6 and len(some := list(islice(parts, count))) == count:
            file.write(json.dumps(shape(some), ensure_ascii=False) + "\n")


def patent(parts: list[str]) -> dict:
    return {"title": parts[0][:60], "text": " ".join(parts[:3])[60:], "claims": parts[3]}


def chat(parts: list[str]) -> dict:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": part} for i, part in enumerate(parts)]}


with scratch(sys.argv[1]) as text:
    table("Records", "Tokenizer", "`prepare`", "`datasets.map`", "Times faster")
    for title, job, name, size, flags in (
        ("Three fields, 2 kB", patent, GPT2, 500, (*PATENTS, "--add-token", "<|sep|>")),
        ("Chats, 4 turns of 500 bytes", chat, SMOL, 500, ("--chat-template", "chatml")),
        ("Chats, 4 turns of 60 bytes", chat, GPT2, 55, ("--chat-template", "chatml")),
    ):
        write("in.jsonl", text, size, 4, job)
        hf_hub_download(name, "tokenizer_config.json")
        rival = ("chat" if job is chat else "template", "in.jsonl")
        theirs = (
            *program("preparing.rivals"),
            *rival,
            hf_hub_download(name, "tokenizer.json"),
        )
        took = cold_medians({"ours": partial(prepare, "in.jsonl", name, *flags)}, 3)
        ours, slow = took["ours"], cold_medians({"map": partial(run, *theirs)}, 1)["map"]
        row(title, name, f"{ours:.1f} s", f"{slow:.1f} s", f"{slow / ours:.1f}")
