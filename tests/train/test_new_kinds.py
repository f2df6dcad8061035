"""A new start, and a new task with its objective, each take edits in three files.

The edits are made in a copy of the package, since the recipe's unions are closed types.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import prose
from training import metrics

import corpusmill

# Each maps a file to pairs of a text that is there, and what is put before it.
A_START = {
    "_run/recipe.py": [
        (
            "Start = Fresh",
            """class Embeddings(Init, frozen=True, kw_only=True, tag="embeddings"):
    def options(self):
        return {"embeddings": self.init}

    def facts(self, quote):
        return {"Started from": f"the embeddings of {quote(public_name(self.init))}"}
""",
        ),
        ("Fresh | Init", "Embeddings | "),
    ],
    "_train/settings.py": [
        (
            "    branch: Annotated[",
            '    embeddings: Annotated[str | None, about("Take its embeddings.")] = None\n',
        ),
    ],
    "_train/starts.py": [
        (
            "# Of those whose option",
            """from corpusmill._run.recipe import Embeddings

class EmbeddingsStarter(Starter):
    option = "embeddings"

    @classmethod
    def begin(cls, recipe, options, tokenizer, console):
        name = options.recipe.embeddings
        start = Embeddings(init=name, init_type=recipe.model.config["model_type"])
        return replace(recipe, start=start)

    def set_weights(self, trainer, data, console):
        trainer.strategy.init_weights(trainer.model, self.recipe.seed)
        trained = open_pretrained(self.recipe.start.init).load(console).model
        table = trainer.model.get_input_embeddings().weight
        table.data.copy_(trained.get_input_embeddings().weight)
""",
        ),
        ("Lora: LoraStarter", "Embeddings: EmbeddingsStarter, "),
    ],
}

A_TASK = {
    "_run/recipe.py": [
        (
            "Objective = (",
            """class Median(Regress, frozen=True, kw_only=True, tag="median"):
    def facts(self, quote):
        return {"Objective": "the median for each text"}
""",
        ),
        ("NextToken | Fill", "Median | "),
        ('"classify", "multilabel"', '"median", '),
    ],
    "_train/objectives.py": [
        (
            "TASK_LOSSES: dict",
            """class MedianLoss(RegressLoss):
    def of_logits(self, logits, labels):
        return (logits[:, 0] - labels).abs().sum()
""",
        ),
        ('"classify": ClassifyLoss', '"median": MedianLoss, '),
    ],
    "_tasks/rules.py": [
        (
            "TASKS: dict",
            """from corpusmill._run.recipe import Median

class FindingMedians(Regressing):
    objective = Median
    metrics = [Metric("mean_error", "distance", is_share=False, sign=-1)]
""",
        ),
        ('"classify": Classifying', '"median": FindingMedians, '),
    ],
}

PROGRAM = """
import json, sys
import corpusmill

corpus, base = sys.argv[1:]
options = dict(size="tiny", seq_len=48, batch_size=2, steps=3, lr=1e-9, quiet=True)
corpusmill.train(corpus, "gpt2", "run", embeddings=base, callback=lambda line: False, **options)
try:
    corpusmill.train(corpus, "gpt2", "run", embeddings="other", **options)
except corpusmill.CorpusmillError as error:
    refusal = str(error)
corpusmill.train(corpus, "gpt2", "run", **options)
options = dict(task="median", out="tuned", epochs=4, quiet=True)
tuned = corpusmill.finetune(base, "numbers.jsonl", **options)
print(json.dumps(tuned | {"refusal": refusal}))
"""


def edit(package, edits):
    for name, insertions in edits.items():
        text = (package / name).read_text("utf-8")
        for anchor, new in insertions:
            assert text.count(anchor) == 1, f"{name} has changed around {anchor!r}"
            text = text.replace(anchor, new + anchor)
        (package / name).write_text(text, "utf-8")


@pytest.mark.medium
def test_a_start_and_a_task_each_take_three_files(corpus_path, run_of):
    package = Path(shutil.copytree(Path(corpusmill.__file__).parent, "edited/corpusmill"))
    for edits in (A_START, A_TASK):
        assert len(edits) == 3
        edit(package, edits)
    words = sorted({word for text in prose()[:20] for word in text.split()})[:160]
    records = [
        {"text": f"{word} {'class' if n % 2 else 'function'}", "label": n % 2 * 2.5}
        for n, word in enumerate(words)
    ]
    Path("numbers.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    base = run_of("gpt2", size="tiny")

    command = [sys.executable, "-c", PROGRAM, corpus_path, base]
    env = os.environ | {"PYTHONPATH": str(package.parent.absolute())}
    result = json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)

    ours, theirs = (load_file(Path(run, "model/model.safetensors")) for run in ("run", base))
    assert {
        name
        for name in ours
        if ours[name].dim() > 1 and ours[name].allclose(theirs[name], atol=1e-6)
    } == {"transformer.wte.weight"}
    assert [line["step"] for line in metrics()] == [1, 2, 3]
    assert "this call has --embeddings other" in result["refusal"]
    assert "| Started from | the embeddings of" in Path("run/model/README.md").read_text()

    assert result["mean_error"] < result["floor"] / 2
    card = Path("tuned/model/README.md").read_text()
    assert "| Objective | the median for each text |" in card
    assert f"| distance | {result['mean_error']:.3f} ±" in card
