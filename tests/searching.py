"""Small tables of queries and passages, and stand-ins for published embedders."""

import csv
import random
import time
from pathlib import Path

import corpusmill

# A query names its passage's topic by another word, so that counting words cannot find it.
TOPICS = dict(
    zip(
        ["cat", "dog", "red", "blue", "one", "two", "sun", "moon", "up", "down", "left", "right"],
        [
            "class",
            "list",
            "file",
            "name",
            "value",
            "type",
            "error",
            "module",
            "object",
            "string",
            "number",
            "function",
        ],
        strict=True,
    )
)
FILLERS = ["the", "of", "is", "a", "in", "to", "and", "with", "for", "that"]
PLAIN = {"precision": "fp32", "quiet": True}


def pairs(count, seed=0):
    rng = random.Random(seed)
    for number in range(count):
        asked, told = list(TOPICS.items())[number % len(TOPICS)]
        yield " ".join([*rng.choices(FILLERS, k=4), asked]), f"{told} it has"


def write_pairs(name, rows, header=("query", "passage")):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*filter(None, [header]), *rows])


def embed(model, file="train.csv", out="run", **options):
    return corpusmill.finetune(model, file, "embed", out, **{"epochs": 2} | PLAIN | options)


def publish_embedder(run, folder, pooling="mean", include_prompt=True, more=(), **options):
    """Have sentence-transformers itself write the folder."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(Path(run, "model")), max_seq_length=24)
    pooled = modules.Pooling(body.get_embedding_dimension(), pooling, include_prompt)
    model = SentenceTransformer(modules=[body, pooled, *more], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def search_slowly(*arguments):
    from corpusmill._tasks.embedder import Embedder

    passages = Embedder.passages
    Embedder.passages = lambda *given: time.sleep(1.1) or passages(*given)
    corpusmill.search(*arguments, quiet=True)
