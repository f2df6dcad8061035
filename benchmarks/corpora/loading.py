"""`loading.py TEXT` times shuffled batches: beside `datasets`, on a slow drive and after a seek."""

import statistics
import sys
import time

from benchmarks.corpora.synthetic import write_index
from benchmarks.harness import (
    GPT2,
    prepare,
    repeated,
    row,
    run,
    scratch,
    table,
    write_texts,
)

LENGTH, BATCH = 1024, 32


def tokens_per_second(loader) -> float:
    began = time.perf_counter()
    tokens = sum(batch["input_ids"].numel() for batch in loader)
    return tokens / (time.perf_counter() - began)


def beside_datasets() -> None:
    """Time one epoch without workers. `datasets` has run_clm.py's columns, or only the ids."""
    import datasets
    import numpy as np
    from torch.utils.data import DataLoader

    import corpusmill

    datasets.disable_progress_bars()
    ids = np.stack([row["input_ids"] for row in corpusmill.open("out").rows(LENGTH)])
    columns = {"input_ids": ids.astype("i4"), "attention_mask": np.ones_like(ids, "i1")}
    datasets.Dataset.from_dict(columns | {"labels": ids}).save_to_disk("blocks")
    blocks = datasets.load_from_disk("blocks").shuffle(seed=0).with_format("torch")

    def ours():
        rows = corpusmill.open("out").rows(LENGTH)
        return DataLoader(rows.shuffled(), BATCH, collate_fn=rows.collate)

    loaders = {
        "corpusmill": ours,
        "`datasets`, as `run_clm.py` stores it": lambda: DataLoader(blocks, BATCH),
        "`datasets`, ids only": lambda: DataLoader(blocks.select_columns("input_ids"), BATCH),
    }
    turns = [[tokens_per_second(loader()) for loader in loaders.values()] for _ in range(5)]
    medians = list(map(statistics.median, zip(*turns, strict=True)))
    table("Shuffled into a `DataLoader`", "Tokens/s", "corpusmill is faster by")
    for name, median in zip(loaders, medians, strict=True):
        row(name, f"{median / 1e6:.1f} M", f"{medians[0] / median:.1f}")


def from_a_slow_drive(title: str, path: str) -> None:
    """Time opening a corpus and reading three windows of its order, with 20 ms for each read."""
    from torch.utils.data import DataLoader

    import corpusmill
    from corpusmill._rows.order import Order, block_rows
    from corpusmill._store import container

    order = Order(len(corpusmill.open(path).rows(LENGTH)), block_rows(LENGTH), seed=0)
    count = 0
    for _ in range(3):
        count += len(order.rows_from(count))
    read, sizes = container.read_bytes, []

    def read_slowly(*arguments):
        time.sleep(0.02)
        data = read(*arguments)
        sizes.append(len(data))
        return data

    container.read_bytes = read_slowly
    began = time.perf_counter()
    rows = corpusmill.open(path).rows(LENGTH)
    tokens_per_second(DataLoader(rows.shuffled(count), BATCH, collate_fn=rows.collate))
    rate = count * LENGTH / (time.perf_counter() - began)
    container.read_bytes = read
    row(title, f"{rate / 1e6:.1f} M", f"{sum(sizes) / (2 * count * LENGTH):.2f}")


SEEK = (
    "import corpusmill; rows = corpusmill.open('large').rows(1024); "
    "assert len(list(rows.shuffled(32, start=32 * 10**6))) == 32; print(len(rows) * 1024)"
)

with scratch(sys.argv[1]) as text:
    prepare(text, GPT2)
    beside_datasets()
    prepare(write_texts("long.jsonl", repeated(text), 1e9), GPT2)
    write_index("large", GPT2, 12_200_000, 500, 7000, with_ids=True)
    planning = run(sys.executable, "-c", SEEK)
    table("With 20 ms a read", "Tokens/s", "Bytes read for each one used")
    from_a_slow_drive("1 GB of the text", "out")
    from_a_slow_drive("A synthetic corpus", "large")
    seek = statistics.median(run(sys.executable, "-c", SEEK).seconds for _ in range(5))
    table("Tokens", "Planning, once", "Opening, and the batch of step 1,000,000")
    row(f"{int(planning.out):,}", f"{planning.seconds:.1f} s", f"{seek:.2f} s")
