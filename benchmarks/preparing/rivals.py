"""What `prepare` is measured against: `rivals.py JOB TEXT TOKENIZER_JSON`."""

import os
import sys


def with_datasets(text: str, tokenizer_json: str) -> None:
    """As run_clm.py and run_mlm.py do it, on two processes, keeping only the ids."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_json)
    options = {"add_special_tokens": False, "return_attention_mask": False}
    _mapped(text, lambda batch: {"input_ids": tokenizer(batch["text"], **options)["input_ids"]})


def _mapped(text: str, function: object) -> object:
    import datasets

    records = datasets.load_dataset("json", data_files=text, split="train")
    return records.map(function, batched=True, num_proc=2, remove_columns=records.column_names)


def with_datatrove(shards: str, tokenizer_json: str) -> None:
    """Two tasks on two workers, one for each file in the folder `shards`, with no shuffling."""
    from datatrove.pipeline.readers import JsonlReader

    _through_datatrove([JsonlReader(shards)], tokenizer_json)


def pages(shards: str, tokenizer_json: str) -> None:
    """As FineWeb was made, with Trafilatura. Pages outside a crawl come as JSON Lines."""
    from datatrove.pipeline.extractors import Trafilatura
    from datatrove.pipeline.readers import JsonlReader, WarcReader

    reader = WarcReader if "warc" in os.listdir(shards)[0] else JsonlReader
    _through_datatrove([reader(shards), Trafilatura()], tokenizer_json)


def _through_datatrove(steps: list, tokenizer_json: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.tokens import DocumentTokenizer

    # Its default batch of 10,000 documents takes gigabytes. Forking spares it two imports.
    writer = DocumentTokenizer("out/ids", tokenizer_json, shuffle_documents=False, batch_size=1000)
    LocalPipelineExecutor(
        [*steps, writer], tasks=2, workers=2, logging_dir="out/logs", start_method="fork"
    ).run()


def blocks(text: str, tokenizer_json: str) -> None:
    """As run_clm.py does it: tokenize, then join and cut into rows of 1,024."""
    from itertools import chain

    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_json)

    def encode(batch: dict) -> dict:
        return {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}

    def cut(batch: dict) -> dict:
        ids = list(chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[at : at + 1024] for at in range(0, len(ids) - 1023, 1024)]}

    _mapped(text, encode).map(cut, batched=True, num_proc=2)


def template(text: str, tokenizer_json: str) -> None:
    """The patents template, with the loss on the claims."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_json)
    tokenizer.add_tokens(["<|sep|>"], special_tokens=True)

    def shape(batch: dict) -> dict:
        pairs = zip(batch["title"], batch["text"], strict=True)
        prompts = [f"{title}<|sep|>{text}<|sep|>" for title, text in pairs]
        texts = [prompt + claims for prompt, claims in zip(prompts, batch["claims"], strict=True)]
        found = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)
        starts = [found.char_to_token(i, len(prompt)) for i, prompt in enumerate(prompts)]
        return {"input_ids": found["input_ids"], "first_target": starts}

    _mapped(text, shape)


def chat(text: str, tokenizer_json: str) -> None:
    """ChatML with generation markers, which `transformers` needs for a mask."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer_json)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}"
        "{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )

    def shape(batch: dict) -> dict:
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        found = tokenizer.apply_chat_template(batch["messages"], **options)
        return {name: found[name] for name in ("input_ids", "assistant_masks")}

    _mapped(text, shape)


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

    os.mkdir("out")
    with open(text, "rb", buffering=1 << 20) as lines, open("out/ids", "wb") as out:
        while batch := lines.readlines(1 << 24):
            encode([msgspec.json.decode(line)["text"] for line in batch]).astype(np.uint16).tofile(
                out
            )


if __name__ == "__main__":
    jobs = {
        "datasets": with_datasets,
        "datatrove": with_datatrove,
        "pages": pages,
        "bare": bare,
        "blocks": blocks,
        "template": template,
        "chat": chat,
    }
    jobs[sys.argv[1]](*sys.argv[2:])
