"""The public surface: commands, flags, functions, attributes, routes and the keys of results.

Users' scripts rely on all of it. So a change to these lists is a decision, and one that takes
something away needs a row in CHANGELOG.md.
"""

import http.client
import inspect
import json
import re
import runpy
import shutil
import sys
from contextlib import closing
from pathlib import Path
from unittest import mock

import click
import huggingface_hub
import pytest
from fixtures.record import STEPS
from support import ROOT, cli, kill, start
from training import metrics

import corpusmill

# A flag is written with its value or choices, `...` if it may be repeated, and its default.
GENERAL = ["--config FILE", "--json"]
READING = [
    "--format auto|jsonl|json|csv|tsv|txt|parquet|arrow|fasta"
    "|html|warc|wikipedia|wikiextractor|epub|subtitles|pdf|docx|xlsx = auto",
    "--quoting auto|doubled|backslash|none = auto",
    "--encoding TEXT",
    "--document-per auto|file|paragraph|line = auto",
    "--separator TEXT",
    "--delimiter TEXT",
    "--no-header",
    "--hf-split TEXT = train",
    "--hf-config TEXT",
    "--hf-revision TEXT",
    "--max-record-size TEXT = 16MB",
]
SHAPING = [
    "--text-key TEXT",
    "--template TEXT",
    "--train-on TEXT...",
    "--examples",
    "--chat",
    "--chat-template TEXT",
    "--messages-key TEXT",
    "--prompt-key TEXT",
    "--completion-key TEXT",
    "--chosen-key TEXT",
    "--rejected-key TEXT",
    "--image-key TEXT",
    "--caption-key TEXT",
    "--image-dir TEXT",
    "--image-token TEXT = <image>",
    "--image-positions N = 576",
    "--hook TEXT",
    "--hook-arg TEXT...",
    "--ids-key TEXT",
    "--normalize none|NFC|NFKC|NFD|NFKD = none",
    "--ftfy",
    "--wikitext-detokenize",
]
PREPARING = [
    *READING,
    *SHAPING,
    "--keep-field TEXT...",
    "--tokenizer TEXT",
    "--add-token TEXT...",
    "--special-tokens text|parse = text",
    "--engine auto|reference = auto",
    "--on-error stop|skip = stop",
    "--workers N",
    "--memory TEXT",
    "--ray TEXT",
    "--trust-sizes",
    "--chunk-size TEXT = 16MB",
]
CURATING = [
    "--near-duplicates",
    "--similarity X = 0.7",
    "--language-share X = 0.5",
    "--rules",
    "--threshold TEXT...",
    "--rules-file TEXT",
    "--like TEXT...",
    "--keep TEXT",
    "--exclude TEXT...",
    "--exclude-words N = 8",
    "--where TEXT...",
]
VOCABULARY = [
    "--kind bpe|wordpiece|unigram",
    "--vocab-size N",
    "--lowercase",
    "--prefix-space",
    "--language TEXT",
    "--sample-size TEXT = 250MB",
]
EXAMPLES = [
    "--too-long auto|cut|drop|split = auto",
    "--cut-side start|end = start",
    "--cut-field TEXT...",
    "--min-tokens N = 0",
    "--dedupe",
    "--split-by document|prompt = document",
    "--fim-rate X = 0.5",
    "--fim-spm-rate X = 0.5",
    "--fim-token TEXT...",
]
ROWS = [
    *EXAMPLES,
    "--seq-len N = 1024",
    "--objective causal|mlm|fim|dpo",
    "--packing concat|best-fit|none",
    "--seed N = 0",
    "--split all|train|validation = all",
    "--mask-probability X = 0.15",
    "--whole-word, --whole-word-masking",
    "--gap N = 0",
]
TRAINING = [
    *EXAMPLES,
    "--model TEXT",
    "--size TEXT",
    "--init TEXT",
    "--transfer TEXT",
    "--branch TEXT",
    "--lora N",
    "--beta X",
    "--recipe tuned|classic",
    "--objective causal|mlm|fim|dpo",
    "--seq-len N",
    "--batch-size N",
    "--lr X",
    "--warmup-steps N",
    "--weight-decay X",
    "--dropout X",
    "--seed N = 0",
    "--packing concat|best-fit|none",
    "--mask-probability X",
    "--whole-word, --whole-word-masking",
    "--validation-fraction X",
    "--out TEXT",
    "--steps N",
    "--tokens TEXT",
    "--epochs X",
    "--budget TEXT",
    "--finish",
    "--checkpoint-every TEXT = 10m",
    "--eval-every N = 200",
    "--time-limit TEXT",
    "--device TEXT = auto",
    "--parallel ddp|fsdp|tensor",
    "--rank-timeout TEXT = 10m",
    "--precision auto|fp32|bf16|fp16 = auto",
    "--kernels auto|reference = auto",
    "--micro-batch-size N",
    "--device-memory TEXT",
    "--tensorboard",
    "--wandb",
    "--dry-run",
]
EVALUATING = [
    "--text TEXT...",
    "--pairs TEXT...",
    "--test TEXT...",
    "--label-key TEXT",
    "--limit N",
    "--sample N = 2000",
    "--seed N = 0",
    "--seq-len N",
    "--details TEXT",
    "--device TEXT = auto",
    "--precision auto|fp32|bf16|fp16 = auto",
    "--batch-size N",
    "--on-error stop|skip = stop",
    *READING,
    *(flag for flag in SHAPING if not re.match("--(chosen|rejected|image|caption)", flag)),
]
DOCTORING = [
    "--model TEXT = gpt2",
    "--size TEXT",
    "--seq-len N",
    "--device TEXT = auto",
    "--precision auto|fp32|bf16|fp16 = auto",
]
FINE_TUNING = [
    "--task classify|multilabel|tag|regress|embed|multiclass",
    "--budget TEXT",
    "--test TEXT",
    "--validation TEXT",
    "--text-key TEXT...",
    "--label-key TEXT",
    "--epochs N",
    "--batch-size N",
    "--lr X",
    "--dropout X",
    "--seq-len N",
    "--validation-fraction X",
    "--seed N = 0",
    "--out TEXT",
    "--checkpoint-every TEXT = 10m",
    "--time-limit TEXT",
    "--device TEXT = auto",
    "--precision auto|fp32|bf16|fp16 = auto",
    "--kernels auto|reference = auto",
    "--micro-batch-size N",
    "--device-memory TEXT",
    "--tensorboard",
    "--wandb",
    "--format auto|jsonl|json|csv|tsv|txt|parquet|arrow|fasta"
    "|html|warc|wikipedia|wikiextractor|epub|subtitles|pdf|docx|xlsx = auto",
    "--quoting auto|doubled|backslash|none = auto",
    "--encoding TEXT",
    "--delimiter TEXT",
    "--no-header",
]
# Each command's usage, and its flags.
WRITING = [
    "--tokens N",
    "--temperature X",
    "--top-k N = 40",
    "--top-p X",
    "--repetition-penalty X",
    "--seed N = 0",
    "--no-chat",
    "--system TEXT",
    "--device TEXT = auto",
]
COMMANDS = {
    "": ("COMMAND [ARGS]...", ["--version"]),
    "cache": ("COMMAND [ARGS]...", []),
    "cache list": ("", GENERAL),
    "cache verify": ("[CORPUS]", GENERAL),
    "cache prune": (
        "[CORPUS|RUN]",
        [*GENERAL, "--older-than TEXT", "--max-size TEXT", "--dry-run"],
    ),
    "pretrain": (
        "INPUT...",
        [
            *GENERAL,
            *TRAINING,
            *VOCABULARY,
            *PREPARING,
            *CURATING,
            "--text TEXT...",
            "--pairs TEXT...",
        ],
    ),
    "curate": (
        "CORPUS",
        [
            *GENERAL,
            *READING,
            *CURATING,
            "--language TEXT...",
            "--out TEXT",
            "--workers N",
            "--memory TEXT",
            "--ray TEXT",
        ],
    ),
    "tokenizer": (
        "INPUT...",
        [
            *GENERAL,
            *READING,
            *SHAPING,
            *VOCABULARY,
            "--out TEXT",
            "--add-token TEXT...",
            "--seed N = 0",
            "--trim TEXT",
            "--memory TEXT",
            "--on-error stop|skip = stop",
        ],
    ),
    "prepare": ("INPUT...", [*GENERAL, *PREPARING, "--out TEXT"]),
    "explain": ("INPUT...", [*GENERAL, *PREPARING, "--out TEXT"]),
    "show": (
        "CORPUS",
        [
            *GENERAL,
            *ROWS,
            "--validation-fraction X = 0.01",
            "--row N = 0",
            "--rows N = 2",
            "--color auto|always|never = auto",
        ],
    ),
    "view": (
        "TARGET...",
        [
            *GENERAL,
            *ROWS,
            "--validation-fraction X = 0.01",
            "--port N",
            "--token",
            "--corpus TEXT...",
            "--host TEXT = 127.0.0.1",
            "--allow-host TEXT...",
            "--no-browser",
            "--image-dir TEXT",
            "--tokenizer TEXT",
            "--data-params TEXT",
        ],
    ),
    "export": (
        "CORPUS|RUN",
        [
            *GENERAL,
            *ROWS,
            "--format hdf5|megatron|parquet|nanogpt|llmc|sagemaker|hf|gguf",
            "--out TEXT",
            "--quantize f16|q8_0|f32 = f16",
            "--shuffle",
            "--validation-fraction X",
            "--shard-tokens N",
            "--workers N",
        ],
    ),
    "cerebras": (
        "",
        [
            "--config TEXT",
            "--special-tokens text|parse = text",
            "--memory TEXT",
            "--ray TEXT",
            "--max-record-size TEXT = 16MB",
            "--encoding TEXT",
            "--json",
        ],
    ),
    "train": ("CORPUS...", [*GENERAL, *TRAINING]),
    "sample": (
        "MODEL [PROMPT]",
        [
            *GENERAL,
            *WRITING,
            "--field TEXT...",
            "--input TEXT",
            "--out TEXT",
            "--text-key TEXT",
            "--batch-size N = 16",
            *(flag for flag in READING if flag in FINE_TUNING or "--document-per" in flag),
        ],
    ),
    "chat": ("MODEL", [*GENERAL, *WRITING]),
    "eval": ("MODEL...", [*GENERAL, *EVALUATING]),
    "doctor": ("", [*GENERAL, *DOCTORING]),
    "search": (
        "MODEL FILE QUERY",
        [
            *GENERAL,
            *READING,
            "--top N = 5",
            "--device TEXT = auto",
            "--text-key TEXT",
            "--template TEXT",
            "--on-error stop|skip = stop",
        ],
    ),
    "finetune": ("MODEL FILE", [*GENERAL, *FINE_TUNING]),
    "publish": ("RUN REPO", [*GENERAL, "--private", "--language TEXT", "--license TEXT"]),
    "sagemaker": ("[train]", []),
}


def run_here(*arguments):
    """The command line runs in this process, which spares starting Python."""
    with (
        mock.patch.object(sys, "argv", ["corpusmill", *map(str, arguments)]),
        pytest.raises(SystemExit) as end,
    ):
        runpy.run_module("corpusmill", run_name="__main__")
    assert not end.value.code


@pytest.fixture(scope="module")
def commands():
    """Click's objects, found by watching which group the program starts."""
    with mock.patch.object(click.Group, "main", autospec=True, side_effect=SystemExit) as main:
        run_here()

    def walk(name, command, parent):
        context = click.Context(command, parent, **command.context_settings)
        yield name, (command, context)
        for word in command.list_commands(context) if isinstance(command, click.Group) else ():
            yield from walk(f"{name} {word}".strip(), command.get_command(context, word), context)

    return dict(walk("", main.call_args.args[0], None))


def flags_of(command, context):
    for option in command.params:
        if isinstance(option, click.Option):
            flag, text = option.get_help_record(context)
            default = re.search(r"Default: (\S+)\.$", text)
            yield (
                flag + ("..." if option.multiple else "") + (f" = {default[1]}" if default else "")
            )


def test_the_commands(commands):
    assert sorted(commands) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_arguments_and_flags(commands, name):
    (command, context), (usage, flags) = commands[name], COMMANDS[name]
    assert " ".join(command.collect_usage_pieces(context)) == f"[OPTIONS] {usage}".strip()
    assert sorted(flags_of(command, context)) == sorted(flags)


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_both_flags_for_help(capsys, flag):
    run_here("prepare", flag)
    assert capsys.readouterr().out.startswith("Usage: corpusmill prepare [OPTIONS] INPUT...")


def test_the_packages_names():
    assert sorted(corpusmill.__all__) == [
        "Corpus",
        "CorpusmillError",
        "Rows",
        "cerebras",
        "chat",
        "curate",
        "doctor",
        "eval",
        "explain",
        "export",
        "finetune",
        "mix",
        "open",
        "prepare",
        "pretrain",
        "publish",
        "sagemaker",
        "sample",
        "search",
        "show",
        "train",
        "train_tokenizer",
        "view",
    ]
    assert all(callable(getattr(corpusmill, name)) for name in corpusmill.__all__)


def positional(function):
    """Keyword-only parameters are left out, so that a signature may spell out its options."""
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(
        p.name if p.default is p.empty else f"{p.name}={p.default!r}"
        for p in parameters
        if p.kind is p.POSITIONAL_OR_KEYWORD
    )


POSITIONAL = {
    "cerebras": "config",
    "chat": "model, lines=None",
    "curate": "corpus, out=None",
    "explain": "inputs, tokenizer, out=None",
    "doctor": "",
    "eval": "models",
    "export": "corpus, format, out",
    "finetune": "model, file, task=None, out=None",
    "mix": "weights",
    "open": "path",
    "prepare": "inputs, tokenizer, out=None",
    "pretrain": "inputs, model=None, out=None",
    "publish": "run, repo",
    "sagemaker": "",
    "sample": "run, prompt=''",
    "search": "model, file, query",
    "show": "corpus",
    "train": "corpus, model=None, out=None",
    "train_tokenizer": "inputs, out",
    "view": "target",
}


def test_the_functions_positional_parameters():
    names = (name for name in corpusmill.__all__ if name.islower())
    assert {name: positional(getattr(corpusmill, name)) for name in names} == POSITIONAL


def keywords(flags):
    return {name.replace("-", "_") for flag in flags for name in re.findall(r"--([\w-]+)", flag)}


def accepted_by(function, *arguments):
    """Of all commands' options, those that a call takes, with None for their defaults.

    Each one that is refused is left out, until the call succeeds or stops at the input `missing`.
    """
    names = keywords(flag for _, flags in COMMANDS.values() for flag in flags)
    names |= {"quiet", "fingerprint", "no_such_option"}
    names -= set(re.findall(r"(?:^|, )(\w+)", positional(function)))
    while True:
        try:
            function(*arguments, **dict.fromkeys(names))
        except (corpusmill.CorpusmillError, TypeError) as error:
            if unknown := re.search(
                r"(?:no option |unexpected keyword argument ')(\w+)", str(error)
            ):
                names.remove(unknown[1])
                continue
            if "missing" not in str(error):
                raise
        return names


@pytest.fixture
def stored():
    """Tiny corpora, runs and exports, in the working folder."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", ".", dirs_exist_ok=True)


CALLS = {
    "cerebras": ["missing"],
    "chat": ["./missing"],
    "curate": ["missing"],
    "explain": ["missing", "tokenizer", "out"],
    "eval": ["./missing"],
    "export": ["missing", "hdf5", "out"],
    "finetune": ["bert", "missing", "classify", "out"],
    "prepare": ["missing", "tokenizer", "out"],
    "pretrain": ["missing", "llama.json", "out"],
    "publish": ["missing", "me/model"],
    "sample": ["./missing"],
    "show": ["missing"],
    "train": ["missing", "llama.json", "out"],
    "train_tokenizer": ["missing", "out"],
    "view": ["missing"],
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_takes_its_commands_flags_as_keywords(stored, name):
    flags = COMMANDS["tokenizer" if name == "train_tokenizer" else name][1]
    others = keywords(GENERAL) | set(re.findall(r"\w+", POSITIONAL[name]))
    assert accepted_by(getattr(corpusmill, name), *CALLS[name]) == keywords(flags) - others | {
        "quiet"
    }


def test_the_keywords_of_open_and_rows(stored):
    assert accepted_by(corpusmill.open, "plain") == {"fingerprint"}
    options = keywords(ROWS) - {"seq_len", "objective", "packing", "seed"} | {"validation_fraction"}
    assert accepted_by(corpusmill.open("plain").rows) == options


def members(thing):
    """Public attributes, methods with their positional parameters, and Python's protocols."""
    protocols = {"__len__", "__getitem__", "__getitems__", "__iter__", "__enter__", "__exit__"}
    found = set(dir(thing)) & protocols
    for name in (name for name in dir(thing) if not name.startswith("_")):
        value = getattr(thing, name)
        found.add(f"{name}({positional(value)})" if callable(value) else name)
    return found


SEQUENCE = {"__len__", "__getitem__", "__iter__"}


def test_a_corpus(stored):
    corpus = corpusmill.open("marked")
    assert isinstance(corpus, corpusmill.Corpus)
    assert members(corpus) == SEQUENCE | {
        "fingerprint",
        "path",
        "report",
        "tokenizer_path",
        "tokens",
        "vocab_size",
        "spans(index)",
        "rows(seq_len=1024, objective=None, packing=None, seed=0)",
    }
    assert corpus.spans(0)[0].keys() == {"start", "stop", "name", "trained", "sequence", "image"}


def test_rows(stored):
    rows = corpusmill.open("plain").rows(32)
    assert isinstance(rows, corpusmill.Rows)
    assert members(rows) == SEQUENCE | {
        "account",
        "vocab_size",
        "collate(rows, model=None)",
        "shuffled(count=None)",
    }
    assert members(rows.shuffled(start=1)) == SEQUENCE | {"__getitems__"}
    arrays = {"input_ids", "labels", "position_ids", "attention_mask"}
    assert rows[0].keys() == arrays
    pair = corpusmill.open("pairs").rows(32)[0]
    assert pair.keys() == {f"{side}_{name}" for side in ("chosen", "rejected") for name in arrays}
    assert sorted(rows.account) == KEYS["account"].split()


def test_a_mixture(stored):
    mixture = corpusmill.mix({corpusmill.open(name).rows(32): 1 for name in ("plain", "utf-16")})
    assert members(mixture) == {"__len__", "collate(rows, model=None)", "shuffled(count=None)"}
    assert members(mixture.shuffled(start=1)) == SEQUENCE


def view(target):
    return corpusmill.view(target, port=0, no_browser=True, quiet=True)


@pytest.mark.medium
def test_the_viewer(stored):
    with view("plain") as viewer:
        assert members(viewer) == {"__enter__", "__exit__", "close()", "port", "url"}


# What a route answers: the keys of a JSON object, another type, or a status. There is no image to
# show, so that route answers 400 where it exists.
SHARED_ROUTES = {
    "/": "text/html",
    "/api/row?row=1": "row rows sequences",
    "/api/warnings": "list",
    "/api/summary": "accounts histogram tables tiles",
    "/api/search?text=e": "hits next notes of",
    "/api/image": 400,
    "/api/curves": 404,
    "/api/batch": 404,
    "/api/version": "version",
    "/api/compare": 404,
    "/api/other": 404,
}
ROUTES = {
    "plain": SHARED_ROUTES
    | {
        "/api/about": "kind layout name options pages unfit",
        "/api/curation": "attributes choices clusters documents has_rules has_rules_file "
        "languages notes sampled tokens",
        "/api/kept": "command cuts documents least_score problems shares tokens",
        "/api/document": "shown text tokens",
        "/api/cluster": 400,
    },
    "hdf5": SHARED_ROUTES | {"/api/about": "files kind name pages"},
    "pretrained": SHARED_ROUTES
    | {
        "/api/about": "files kind layout name pages",
        "/api/row?row=1": "batches row rows sequences steps_done",
        "/api/search?text=e": "hits next notes of steps_done",
        "/api/samples": "steps",
        "/api/mixture": "table",
        "/api/image": 404,
        "/api/curves": "caveats grad_norm last loss lr origin scores settings speed spikes status "
        "steps validation",
        "/api/batch": "line rows size spike step",
    },
}


def answer(port, route):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", route)
        response = connection.getresponse()
        body, kind = response.read(), response.headers.get_content_type()
    if response.status != 200:
        assert json.loads(body).keys() == {"error"}
        return response.status
    if kind != "application/json":
        return kind
    found = json.loads(body)
    return " ".join(sorted(found)) if isinstance(found, dict) else type(found).__name__


@pytest.mark.medium
@pytest.mark.parametrize("target", ROUTES)
def test_the_viewers_routes(stored, target):
    with view(target) as viewer:
        assert {route: answer(viewer.port, route) for route in ROUTES[target]} == ROUTES[target]


TRAIN = f"--steps {STEPS} --precision fp32 --device cpu"
COMMAND_LINES = {
    "tokenizer": "tokenizer text.jsonl --text-key said --vocab-size 300 --out new",
    "explain": "explain text.jsonl --text-key said --tokenizer tokenizer --out new",
    "curate": "curate plain --near-duplicates --out new --workers 1",
    "curate, plain": "curate plain --workers 1",
    "show": "show plain --seq-len 32",
    "export": "export plain --format parquet --out new --workers 1",
    "cerebras": "cerebras --config modelzoo/config.yaml",
    "train": f"train marked --out gpt2 {TRAIN}",
    "train --dry-run": f"train marked --out gpt2 --dry-run {TRAIN}",
    "pretrain": f"pretrain text.jsonl --out pretrained {TRAIN}",
    "sample": "sample gpt2 The --tokens 2",
    "sample, masked": "sample bert The",
    "eval": "eval gpt2 --text text.jsonl --text-key said",
    "eval, masked": "eval bert --text text.jsonl --text-key said --sample 20",
    "eval, pairs": "eval gpt2 --pairs minimal.csv",
    "finetune": "finetune bert labelled.csv --out new --epochs 1",
    "export, hf": "export gpt2 --format hf --out new",
    "cache list": "cache list",
    "cache verify": "cache verify plain",
    "cache prune": "cache prune plain --dry-run",
}
# For some results, the way to an object inside them whose keys are held too.
INNER = {
    "export": lambda result: result["splits"]["all"],
    "cerebras": lambda result: result["outputs"][""],
    "sample, masked": lambda result: result["masks"][0][0],
    "eval": lambda result: result["models"][0]["text"][0],
    "eval, masked": lambda result: result["models"][0]["text"][0],
    "eval, pairs": lambda result: result["models"][0]["pairs"][0],
    "cache list": lambda result: result["corpora"][0],
    "cache verify": lambda result: result["corpora"][0],
}


@pytest.mark.parametrize("case", COMMAND_LINES)
def test_the_keys_of_a_result(stored, capsys, case):
    corpusmill.open("plain")  # The cache now knows of a corpus.
    Path("minimal.csv").write_text("good,bad\nIt is.,It are.\n")
    Path("labelled.csv").write_text("text,label\n" + "".join(f"a {i},{i % 2}\n" for i in range(20)))
    run_here(*COMMAND_LINES[case].split(), "--json")
    result = json.loads(capsys.readouterr().out)
    assert sorted(result) == KEYS[case].split()
    if case in INNER:
        assert sorted(INNER[case](result)) == KEYS[f"inside {case}"].split()


@pytest.mark.medium
def test_the_keys_of_prepares_result(stored):
    """The command tunes its process's memory, so it gets a process of its own."""
    done = cli("prepare", "pairs.jsonl", "--tokenizer", "tokenizer", "--out", "new", "--json")
    assert sorted(json.loads(done.stdout)) == KEYS["prepare"].split()
    report = corpusmill.prepare("pairs.jsonl", "tokenizer", "new", quiet=True).report
    assert sorted(report) == KEYS["prepare"].split()


@pytest.mark.medium
def test_the_keys_of_views_result(stored):
    process = start("view", "plain", "--port", 0, "--no-browser", "--json")
    try:
        assert sorted(json.loads(process.stdout.readline())) == KEYS["view"].split()
    finally:
        kill(process)


def test_the_keys_of_publishs_result(stored, capsys, monkeypatch):
    address = "http://127.0.0.1"
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    url = huggingface_hub.RepoUrl(f"{address}/me/model", endpoint=address)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", mock.Mock(return_value=url))
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", mock.Mock())
    empty = huggingface_hub.ModelInfo(id="me/model", siblings=[])
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", mock.Mock(return_value=empty))
    run_here("publish", "gpt2", "me/model", "--json")
    assert sorted(json.loads(capsys.readouterr().out)) == KEYS["publish"].split()


def test_the_keys_of_the_metrics(stored):
    run_here(*COMMAND_LINES["train"].split())
    *_, usual, last = metrics("gpt2")
    assert sorted(usual) == [
        "grad_norm",
        "loss",
        "lr",
        "step",
        "time",
        "tokens",
        "tokens_per_second",
    ]
    assert last.keys() == usual.keys() | {"val_loss", "val_bits_per_byte"}


# The keys of each `--json` result, and of `Rows.account`.
KEYS = {
    "account": "added cut cut_targets documents in_rows left_out padding pieces rows "
    "rows_without_target split stored targets",
    "tokenizer": "bytes_per_token held_out_bytes kind sample_bytes skipped text_bytes tokenizer "
    "unknown_share up_to_date vocab_size",
    "curate": "corpus corpus_documents corpus_tokens documents documents_measured dropped "
    "dropped_tokens examples fingerprint languages least_score notes out seconds thresholds tokens "
    "warnings",
    "curate, plain": "corpus corpus_documents corpus_tokens documents documents_measured dropped "
    "dropped_tokens examples languages least_score notes out repeated_lines sampled seconds "
    "thresholds tokens validation warnings with_email with_phone would_drop",
    "explain": "chunks chunks_to_do corpus reasons up_to_date",
    "show": "account bytes_per_token chats corpus documents fields fingerprint images objective "
    "packing pairs records rows seq_len skipped tokenizer tokens trained_tokens "
    "vocab_size warnings",
    "export": "files files_written format out splits stored_bytes vocab_size",
    "inside export": "added cut cut_targets documents in_rows left_out pieces rows "
    "rows_without_target split stored targets",
    "cerebras": "documents_tokenized files files_written out outputs stored_bytes",
    "inside cerebras": "cut left_out max_seq_length rows skipped",
    "train": "device kernels loss micro_batch_size model parallel parameters precision ranks "
    "recipe recompute run size skipped_steps status step steps tokens val_bits_per_byte val_loss",
    "train --dry-run": "device disk kernels loss memory micro_batch_size model parallel "
    "parameters precision ranks recipe recompute run seconds size skipped_steps status step steps "
    "tokens tokens_per_second val_loss",
    "pretrain": "device kernels loss micro_batch_size model parallel parameters precision ranks "
    "recipe recompute run size skipped_steps status step steps tokens val_bits_per_byte val_loss",
    "sample": "step text",
    "sample, masked": "masks step text",
    "inside sample, masked": "probability token",
    "eval": "models notes",
    "inside eval": "bits_per_byte bytes caveats documents file perplexity pseudo seq_len "
    "standard_error tokens unigram_bits_per_byte unknown_share",
    "eval, masked": "models notes",
    "inside eval, masked": "accuracy accuracy_standard_error bits_per_byte bytes caveats "
    "commonest_token_accuracy documents file pseudo sampled_tokens seq_len standard_error tokens "
    "unigram_bits_per_byte unknown_share",
    "eval, pairs": "models notes",
    "inside eval, pairs": "accuracy caveats chance count file paradigms phenomena "
    "standard_error ties",
    "finetune": "accuracy alternatives baseline baseline_f1 baseline_name beats_baseline "
    "best_epoch caveats count epochs f1 floor floor_f1 labels left_out model "
    "run scored_on standard_error status step steps task",
    "export, hf": "files format out step",
    "cache list": "cache corpora runs",
    "inside cache list": "documents fingerprint inputs last_used path size state tokenizer tokens "
    "versions",
    "cache verify": "corpora ok",
    "inside cache verify": "chunks path problems",
    "cache prune": "deleted dry_run freed kept",
    "prepare": "chunks corpus documents documents_tokenized engine files fingerprint notes "
    "noticed omissions omitted passed_over reasons seconds skipped stored_bytes text_bytes tokens "
    "trained_tokens unknown_share up_to_date",
    "view": "url",
    "publish": "files repo step url",
}
