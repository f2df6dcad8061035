"""The Gaudi example, as far as it runs without a Gaudi: beside optimum-habana's libraries."""

import json
import math
from pathlib import Path

import pytest
from environments import Environment
from support import ROOT, prepare

pytestmark = pytest.mark.guides

EXAMPLE = ROOT / "examples" / "gaudi" / "pretrain_bert.py"
REQUIREMENTS = {
    "Trainer": ["transformers==4.55.4", "accelerate==1.10.1"],
    "GaudiTrainer": ["optimum-habana==1.21.*", "huggingface_hub<1"],
}


@pytest.mark.parametrize(
    "trainer", ["Trainer", pytest.param("GaudiTrainer", marks=pytest.mark.thorough)]
)
def test_the_example_under_transformers_4_55(trainer, wheel, prose_file, wordpiece):
    gaudi = Environment("environment")
    gaudi.borrow("torch", "sympy", "networkx", "numpy", "pyarrow", "h5py")
    del gaudi.variables["PIP_CONSTRAINT"]
    gaudi.install(wheel, *REQUIREMENTS[trainer])
    gaudi.run(gaudi.python, "-m", "pip", "check")
    script = Path(__file__).with_name("beside_transformers_4.py")
    gaudi.run(gaudi.python, script, EXAMPLE, prose_file, wordpiece)
    found = json.loads(Path("found.json").read_text())
    corpus = prepare(prose_file, wordpiece, "ours")
    assert (found["transformers"], found["trainer"]) == ("4.55.4", trainer)
    assert found["fingerprint"] == corpus.fingerprint

    order = corpus.rows(96, "mlm", seed=42, split="train").shuffled(30 * 4)
    assert found["rows"] == [row["input_ids"].tolist() for row in order]
    assert found["rows_after_resuming"] == found["rows"][20 * 4 :]
    shapes = {name: [4, 96] for name in ("input_ids", "labels", "position_ids")}
    assert found["shapes"] == [str(shapes | {"attention_mask": [4, 96, 96]})]
    assert found["losses"][-1] < math.log(corpus.vocab_size) - 0.3
    for with_our_mask, without in found["leaks"]:
        assert with_our_mask < 1e-5 < 1e-4 < without

    # That BERT would attend across packed documents under `train`, which passes it no mask.
    done = gaudi.run("corpusmill", "train", "corpus", "--model", "bert", "--out", "run", status=2)
    assert "needs transformers 5.15, and this environment has 4.55.4" in done.stderr
