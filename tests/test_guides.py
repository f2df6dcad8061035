"""The commands of the README and the guides, run as they are written, on small stand-ins."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import openpyxl
import options_page
import pytest
from backports import zstd
from manual import PAGES, output_of, pattern_of, steps_of, unprinted
from ranks import LOOPBACK, free_port
from stand_in_hub import stand_in_hub
from support import ROOT, copy_as_chat_model, prose, write_jsonl

import corpusmill
from corpusmill._cli.main import app
from corpusmill._model.families import FAMILIES

# This maps the start of a command, or of a block in another language, to why it is not run here.
NOT_RUN = {
    "make demo": "It makes an environment. The thorough test below runs its script.",
    "make test": "This is it.",
    "pip install": "It would change this environment. tests/release installs into fresh ones.",
    "corpusmill chat": "It waits for a line. tests/generate pipes some in.",
    "llama-": "The group gguf installs and runs llama.cpp.",
    "ollama": "The group gguf installs and runs it.",
    "import onnxruntime": "It needs three packages that nothing else does.",
    "lm_eval": "It downloads its tasks. benchmarks/jobs/evaluation.py runs it offline.",
    "hf auth login": "It asks for a token. The stand-in for the Hub is given its own.",
    "PT_HPU_LAZY_MODE=0 python": "It needs a Gaudi. tests/release/test_gaudi.py runs the rest.",
    "python examples/sagemaker/launch.py": "It needs AWS. tests/release runs it against moto.",
    "corpusmill prepare s3://texts/crawl": "It needs a cluster. tests/cluster starts one.",
    "corpusmill train corpus --model bert --out run --device xla": "tests/xla has the runtime.",
    "torchrun --nnodes": "It needs a second machine. tests/train gives each rank a folder.",
}
# The stand-ins do not lead to these messages, so each is looked for in the source instead.
NOT_PRINTED = {
    "… beats … by": "Which model wins depends on the data.",
    "It answers … of … as written": "After two steps, advice follows on the same line.",
}
ELSEWHERE = {"your-name/": "me/", "-per-node 8": "-per-node 2"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, bpe, wordpiece, small_gpt2, run_of):
    """Write the files that the pages name. A folder named like a Hub model stands in for it."""
    folder, texts = tmp_path_factory.mktemp("inputs"), [text[:300] for text in prose()[:60]]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        lines = write_jsonl("text/a.jsonl", texts).read_bytes()
        Path("turkish.jsonl.zst").write_bytes(zstd.compress(lines))
        cells = (text.replace('"', '""') for text in texts)
        Path("train.csv").write_text("id,text\n" + "".join(f'7,"{cell}"\n' for cell in cells))
        shutil.copy(ROOT / "examples" / "patents" / "patents.json", ".")
        Path("images").mkdir()
        Path("images/a.png").touch()
        Path("llava.json").write_text(json.dumps([{"image": "a.png", "caption": "A red door."}]))
        shutil.copy(ROOT / "examples" / "preprocess.yaml", ".")
        shutil.copytree(small_gpt2, "openai-community/gpt2")
        copy_as_chat_model(small_gpt2, "HuggingFaceTB/SmolLM2-135M-Instruct")
        book = openpyxl.Workbook()
        for row in (("Question", "Answer"), ("Is it a class?", "No."), ("What is it?", "A name.")):
            book.active.append(row)
        book.save("faq.xlsx")
        shutil.copytree(wordpiece, "google-bert/bert-base-uncased")
        corpusmill.prepare("text", bpe, "corpus", workers=1, quiet=True)
        shutil.copytree(run_of("bert"), "bert-run")
        shutil.copytree(run_of("gpt2"), "other-run")
        shutil.copytree("bert-run/model", "google-bert/bert-base-multilingual-cased")
        shutil.copytree("bert-run/model", "FacebookAI/xlm-roberta-base")
        shutil.copytree("other-run/model", "HuggingFaceTB/SmolLM2-135M")
        shutil.copytree("other-run/model", "distilbert/distilgpt2")
        shutil.copytree(
            "bert-run/model", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
        )
        write_jsonl("news.jsonl", texts[:8])
        Path("news.txt").write_text(texts[0])
        Path("questions.csv").write_text("question,passage\nWhat is it?,A name.\nWhere?,Here.\n")
        Path("faq.csv").write_text("Question,Answer\n" + "Is it a class?,It is a name.\n" * 9)
        pair = {"prompt": "Is it", "chosen": " a class", "rejected": " a name"}
        write_jsonl("pairs.jsonl", [pair | {"prompt": text[:30]} for text in texts])
        Path("good.txt").write_text("\n".join(texts[:20]))
        minimal = {"good_sentence": "Sen eve geldin.", "bad_sentence": "Sen eve geldik."}
        write_jsonl("turblimp/a.jsonl", [minimal])
        pair = {"sentence_good": "It is a name.", "sentence_bad": "It are a name."}
        write_jsonl("blimp/a.jsonl", [pair | {"UID": uid} for uid in ("wh_island", "npi_present")])
        words = sorted({word for text in texts for word in text.split() if word.isalpha()})
        rows = [f"{word} is here,{n % 2}\n" for n, word in enumerate(words[:30])]
        Path("topics.csv").write_text("text,label\n" + "".join(rows[:20]))
        Path("topics-test.csv").write_text("text,label\n" + "".join(rows[20:]))
        for name, numbers in (("train.conllu", range(20)), ("test.conllu", range(20, 30))):
            lines = (f"1\t{n}\t_\t{'XY'[n % 2]}" + "\t_" * 6 + "\n\n" for n in numbers)
            Path(name).write_text("".join(lines))
    return folder


def without(words, flag):
    at = words.index(flag) if flag in words else len(words)
    return words[:at] + words[at + 2 :]


def shortened(words):
    """Yield the commands to run, in which training takes two small steps, or one epoch."""
    if "embed" in words:
        words = [*words, "--epochs", "1"]
    if not {"train", "pretrain"} & set(words[1:]) or "corpusmill" not in words:
        yield words
        return
    is_sized = "--model" in words and words[words.index("--model") + 1] in FAMILIES
    words = [*without(words, "--batch-size"), "--batch-size", "2"]
    if is_sized:
        words = [*without(words, "--size"), "--size", "tiny"]
    if "--budget" in words:  # The hours are planned for, but not spent.
        yield [*words, "--dry-run"]
    for length in ("--budget", "--tokens", "--steps"):
        words = without(words, length)
    yield [*words, "--steps", "2"]


def open_and_end(words, variables):
    """`view` serves until it is ended, so this fetches its page and then ends it."""
    command = ["env", *words, "--no-browser", "--json"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            with build_opener(ProxyHandler({})).open(url, timeout=60) as page:
                assert b"<title>" in page.read()
        finally:
            process.terminate()


def run_command(line, variables):
    for there, here in ELSEWHERE.items():
        line = line.replace(there, here)
    split = subprocess.run(
        ["bash", "-uc", f"printf '%s\\0' {line}"], capture_output=True, text=True
    )
    assert (split.returncode, split.stderr) == (0, ""), line
    for words in shortened(split.stdout.split("\0")[:-1]):
        if words[:2] == ["corpusmill", "view"]:
            open_and_end(words, variables)
        # Here torch is imported already. But the Hub's client and Ray read their settings once.
        elif words[0] == "corpusmill" and not {"publish", "--ray"} & set(words):
            assert not app.main(words[1:], "corpusmill", standalone_mode=False), line
        else:
            subprocess.run(["env", *words], env=variables, check=True, timeout=300)


def is_one_of(line, texts):
    return any(re.match(pattern_of(text), line.strip()) for text in texts)


@pytest.mark.guides
@pytest.mark.parametrize("page", [page for page in PAGES if [*steps_of(page), *output_of(page)]])
def test_a_page_runs_and_prints_what_it_shows(page, inputs, s3, tmp_path, monkeypatch, capfd):
    """Each block of a page builds on those before it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    local = LOOPBACK | {"PATH": path, "PET_MASTER_PORT": str(free_port())}
    names = {}
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "page"))
    monkeypatch.setattr("webbrowser.open", lambda url: True)
    capfd.readouterr()  # The stand-ins' own messages do not count.
    with stand_in_hub(tmp_path / "hf") as hub:
        for language, step in steps_of(page):
            if step.startswith(tuple(NOT_RUN)):
                continue
            try:
                if language == "python":
                    exec(compile(step, page, "exec"), names)
                else:
                    assert language == "sh", "Run this block, or give the reason in NOT_RUN."
                    run_command(step, os.environ | hub.env | local)
            except Exception as error:
                error.add_note(f"In {page}: {step}")
                raise
    printed = "".join(capfd.readouterr())
    print(printed)  # A failure's report shows it.
    shown = [line for line in output_of(page) if not is_one_of(line, NOT_PRINTED)]
    missing = unprinted(shown, printed)
    assert not missing, "\n".join(["No command printed these lines:", *missing])


def test_only_a_change_of_wording_makes_a_line_unprinted():
    printed = "Prepared a/corpus: 1 document, 900 bytes on disk.\nThe first is 'Hi' (2 passes)."
    same = [
        "Prepared run/corpus: 5,061 documents, 13.4 MB on disk.",
        'The first is "Türkiye\'nin denizleri" (1 pass).',
        "Prepared a/corpus: … on disk.",
    ]
    other = [
        "Made a/corpus: 1 document, 900 bytes on disk.",
        "Prepared a/corpus: 1 document, 900 bytes.",
        "Prepared a/corpus: 1 document, 7 tokens, 900 bytes on disk.",
        "Prepared a/corpus: … in memory.",
        "Finished.",
    ]
    assert unprinted(same + other, printed) == other


def test_each_message_that_is_not_printed_is_in_the_source():
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    assert [
        text for text in NOT_PRINTED if not re.search(pattern_of(text.strip("…")), source)
    ] == []


def test_each_reason_is_still_needed():
    steps = [step for page in PAGES for _, step in steps_of(page)]
    assert [start for start in NOT_RUN if not any(s.startswith(start) for s in steps)] == []
    lines = [line for page in PAGES for line in output_of(page)]
    assert [x for x in NOT_PRINTED if not any(is_one_of(a, [x]) for a in lines)] == []


def test_the_reference_of_options_is_up_to_date():
    assert (ROOT / "docs" / "options.md").read_text("utf-8") == options_page.page()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), ROOT / "benchmarks" / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in anchors, (page.name, name, anchor)


def test_the_flags_in_the_table_for_transformers_exist():
    flags = {flag for option in app.commands["pretrain"].params for flag in option.opts}
    table = (ROOT / "docs" / "other-trainers.md").read_text("utf-8").split("# Flags")[1]
    table = table.split("\n#")[0]
    ours = [line.split(" | ")[1] for line in table.splitlines() if line.startswith("| ")]
    named = set(re.findall(r"--[\w-]*\w", " ".join(ours)))
    assert len(named) > 20
    assert named <= flags


@pytest.mark.thorough
def test_the_demo():
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    done = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    assert "classifier beats counting words" in done
    assert done.endswith("How long can I keep a book? -> For three weeks.\n")
