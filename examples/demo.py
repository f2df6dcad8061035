"""Pretrain a tiny GPT-2 on the documentation that comes with Python. Nothing is downloaded."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import corpusmill

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "demo")
folder.mkdir(parents=True, exist_ok=True)
paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
# Many paragraphs occur in several topics, and some are in the test text too.
records = [json.dumps({"text": text}) for text in paragraphs if len(text) > 80]
text, test, run = folder / "python.jsonl", folder / "test.jsonl", folder / "run"
text.write_text("\n".join(records))
test.write_text("\n".join(records[::30]))

curation = {"near_duplicates": True, "exclude": test}
training = {"size": "tiny", "vocab_size": 2000, "seq_len": 64, "batch_size": 24, "epochs": 4}
corpusmill.pretrain(text, "gpt2", run, **curation, **training)
for prompt in ("A class", "If the exception", "The value of"):
    print(corpusmill.sample(run, prompt, tokens=40, temperature=0.6)["text"], end="\n\n")
corpusmill.eval(run, text=test)
