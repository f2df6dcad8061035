"""What `prepare` is measured against: `rivals.py datasets|bare TEXT TOKENIZER_JSON`."""

import sys


def with_datasets(text: str, tokenizer_json: str) -> None:
    """As run_clm.py and run_mlm.py do it, on two processes, keeping only the ids."""
    import datasets
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_json)
    records = datasets.load_dataset("json", data_files=text, split="train")
    options = {"add_special_tokens": False, "return_attention_mask": False}
    records.map(
        lambda batch: {"input_ids": tokenizer(batch["text"], **options)["input_ids"]},
        batched=True,
        num_proc=2,
        remove_columns=records.column_names,
    )


def bare(text: str, tokenizer_json: str) -> None:
    """Only parse, call the engine on all cores, and write: no checks, no cache, no resuming."""
    import msgspec
    import numpy as np

    with open(tokenizer_json, "rb") as file:
        spec = file.read()
    if b'"merges"' in spec:
        import awkward
        import gigatoken

        engine = gigatoken.Tokenizer.from_json(spec)

        def encode(texts: list[str]) -> np.ndarray:
            return awkward.flatten(engine.encode_batch(texts)).to_numpy()
    else:
        import nanotoken

        engine = nanotoken.Tokenizer.from_json(spec)

        def encode(texts: list[str]) -> np.ndarray:
            return engine.encode_batch(texts, add_special_tokens=False).ids

    with open(text, "rb", buffering=1 << 20) as lines, open("out.bin", "wb") as out:
        while batch := lines.readlines(1 << 24):
            encode([msgspec.json.decode(line)["text"] for line in batch]).astype(np.uint16).tofile(
                out
            )


if __name__ == "__main__":
    {"datasets": with_datasets, "bare": bare}[sys.argv[1]](*sys.argv[2:])
