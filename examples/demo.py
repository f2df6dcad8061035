"""Two jobs in a few minutes: from raw text to a classifier, and from a sheet to a chat model.

The text and its labels come with Python. Two small published models are downloaded, once.
"""

import ast
import csv
import random
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import corpusmill

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
MODULES = {
    "concurrency": "threading queue sched asyncio/locks asyncio/tasks multiprocessing/pool",
    "dates": "calendar _strptime datetime _pydatetime zoneinfo/_zoneinfo",
    "files": "shutil tempfile glob filecmp posixpath genericpath",
    "maths": "statistics fractions random numbers",
    "networks": "socket ftplib smtplib poplib socketserver http/client",
    "text": "textwrap difflib string shlex re/__init__",
}
TRAINING_EXAMPLES, TEST_EXAMPLES = 200, 300


def docstrings(module: str) -> list[str]:
    """Return the first paragraph of each docstring in a module of the standard library."""
    path = Path(sysconfig.get_path("stdlib"), f"{module}.py")
    nodes = ast.walk(ast.parse(path.read_bytes() if path.exists() else ""))
    found = (ast.get_docstring(x) for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef))
    return [" ".join(text.split("\n\n")[0].split()) for text in found if text]


def write_inputs(folder: Path) -> None:
    labels = {
        text: label
        for label, modules in MODULES.items()
        for module in modules.split()
        for text in docstrings(module)
    }
    examples = random.Random(0).sample(sorted(labels.items()), TRAINING_EXAMPLES + TEST_EXAMPLES)
    tables = {"train.csv": examples[:TRAINING_EXAMPLES], "test.csv": examples[TRAINING_EXAMPLES:]}
    for name, rows in tables.items():
        with open(folder / name, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    (folder / "text").mkdir(exist_ok=True)
    for name, text in topics.items():
        (folder / "text" / f"{name}.txt").write_text(text, "utf-8")


folder = Path(sys.argv[1] if len(sys.argv) > 1 else "demo")
folder.mkdir(parents=True, exist_ok=True)
write_inputs(folder)

print("1. Pretrain on Python's language reference, starting from a published model.", flush=True)
curation = {"near_duplicates": True, "exclude": folder / "test.csv"}
corpusmill.pretrain(folder / "text", out=folder / "run", transfer=ENCODER, epochs=1, **curation)

print("\n2. Teach it to tell a docstring's subject.", flush=True)
files = {"file": folder / "train.csv", "test": folder / "test.csv"}
corpusmill.finetune(folder / "run", out=folder / "classifier", **files)
text = "Wait until the other worker lets go."
print(text, "->", corpusmill.sample(folder / "classifier", text)["label"])

print("\n3. Turn a sheet of questions into a model that answers them.", flush=True)
sheet = Path(__file__).with_name("faq.csv")
columns = {"prompt_key": "Question", "completion_key": "Answer", "chat_template": "plain"}
corpusmill.pretrain(sheet, out=folder / "bot", init=DECODER, **columns)
question = "How long can I keep a book?"
print(question, "->", corpusmill.sample(folder / "bot", question)["text"])
