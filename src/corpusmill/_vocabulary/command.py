"""`tokenizer`: sample the input, train within the memory given, and measure on held-out text."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import display_path, read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import TOKENIZER_MARKER, refuse_foreign
from corpusmill._base.settings import non_defaults
from corpusmill._base.units import KB, MB, first_few, format_size, parse_size
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, Source, find_sources, names_of, paths_of, reader_memory
from corpusmill._shape.chat_templates import given_template
from corpusmill._shape.context import Markers, ShapeContext
from corpusmill._shape.hook import hook_digest
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import RecordShape, RecordShaper, as_found, tokens_for
from corpusmill._tokenize.tokenizer import Tokenizer, load_tokenizer, tokenizer_from
from corpusmill._vocabulary import kinds
from corpusmill._vocabulary.sample import Sample, draw
from corpusmill._vocabulary.settings import Kind, TokenizerOptions, VocabularySettings

_BASE, _LEAST_WORK = 150 * MB, 100 * MB
_HELD_OUT = 1 * MB
# What a trainer takes for each byte of the distinct words. benchmarks/memory.py checks these.
_WORD_COST = {"bpe": 150, "wordpiece": 150, "unigram": 200}
_WORD_OVERHEAD = 3  # each word costs as much as this many more bytes would


class _Made(msgspec.Struct):
    key: str = ""
    stamps: str = ""
    names: list[str] = []
    size: int = 0
    identity: str = ""
    report: dict[str, Any] = {}


def train_tokenizer(
    inputs: Inputs, options: TokenizerOptions, console: Console, keep: bool = False
) -> dict[str, Any]:
    """With `keep`, one made in this way stands even if the input was remounted or edited since."""
    return as_found(options.shape, partial(_train_tokenizer, inputs, options, console, keep))


def _settings_key(settings: VocabularySettings) -> msgspec.Raw:
    """Stored tokenizers' keys hold these five names in this order, so both are frozen.

    Add a new setting only when it is not at its default.
    """
    fields = {
        "kind": settings.kind,
        "vocab_size": settings.vocab_size,
        "lowercase": settings.lowercase,
        "language": settings.language,
        "sample_size": settings.sample_size,
    }
    return msgspec.Raw(msgspec.json.encode(fields))  # `digest` would sort the names.


def _train_tokenizer(
    inputs: Inputs, options: TokenizerOptions, console: Console, keep: bool, shape: ShapeSettings
) -> dict[str, Any]:
    settings, job, read = options.vocabulary, options.job, options.read
    added, seed = options.tokenize.add_token, options.tokenizer.seed
    kind, size = settings.kind or "bpe", settings.vocab_size or 32000
    if shape.ids_key:
        raise CorpusmillError("--ids-key gives no text to train a tokenizer on. Give --tokenizer.")
    if size < (least := kinds.least_size(kind, len(added))):
        raise CorpusmillError(
            f"--vocab-size {size} is too small for {kind}. Give at least {least}."
        )
    out = Path(options.tokenizer.out).expanduser().absolute()
    with explain_os_errors(out):
        refuse_foreign(out, TOKENIZER_MARKER, "a tokenizer that corpusmill trained")
        sources = find_sources(inputs, read).sources
        stamps = [(source.path, source.size, source.stamp) for source in sources]
        total = sum(source.size for source in sources)
        hook = shape.hook and hook_digest(shape.hook)
        key = digest(
            _settings_key(settings), added, seed, non_defaults(read), non_defaults(shape), hook
        )
        made = read_optional_json(out / TOKENIZER_MARKER, _Made) or _Made()
        is_same_text = made.stamps == digest(stamps) and all(source.stamp for source in sources)
        if keep:
            is_same_text = (
                made.names == names_of(inputs) and made.size / 2 <= total <= made.size * 2
            )
        if made.key == key and is_same_text and _is_there(out, made):
            console.say(f"The tokenizer in {display_path(out)} is up to date.")
            return made.report | {"tokenizer": str(out), "up_to_date": True}
        work = _work_memory(job, read, sources)
        if (most := parse_size(settings.sample_size, "--sample-size")) < 10 * KB:
            raise CorpusmillError(
                f"--sample-size {most} is in bytes, and too few. Write it like 50MB."
            )
        sample = Sample(min(most, work // 4), seed)
        how = (
            read,
            RecordShape.of(shape, inputs).wanted(),
            _shaper(shape, (*kinds.specials_of(kind), *added), inputs),
        )
        draw(sample, sources, how, job.on_error == "stop", console)
        if not (texts := sample.take()):
            raise CorpusmillError(
                f"{first_few(paths_of(inputs))} holds no text. Check the files and the field."
            )
        tokenizer, report = _train(texts, kind, size, options, work, console)
        report |= {"text_bytes": sample.text_bytes, "skipped": dict(sample.skipped)}
        write_json(out / TOKENIZER_MARKER, _Made())
        tokenizer.save(out)
        made = _Made(key, digest(stamps), names_of(inputs), total, tokenizer.info.identity, report)
        write_json(out / TOKENIZER_MARKER, made)
    _tell(report, out, size, console)
    return report | {"tokenizer": str(out), "up_to_date": False}


def _shaper(shape: ShapeSettings, special: tuple[str, ...], inputs: Inputs) -> RecordShaper:
    """There is no tokenizer yet, so a chat without a template gets one that adds little text."""
    names = (*special, *tokens_for(shape))
    markers = Markers([{"id": 0, "content": name, "special": True} for name in names])
    config = {"chat_template": given_template(shape.chat_template or "plain")}
    config |= {"bos_token": "", "eos_token": ""}
    return RecordShaper(
        shape,
        ShapeContext(
            None, config, markers, image_dir=RecordShape.of(shape, inputs).image_dir or ""
        ),
    )


def _is_there(out: Path, made: _Made) -> bool:
    try:
        return load_tokenizer(str(out)).info.identity == made.identity
    except CorpusmillError:
        return False


def _work_memory(job: JobSettings, read: ReadSettings, sources: list[Source]) -> int:
    base = _BASE + reader_memory(sources, read)
    if job.memory is None:
        return max(machine.memory() // 4 - base, _LEAST_WORK)
    if (total := job.memory) < base + _LEAST_WORK:
        least = -(-(base + _LEAST_WORK) // (10 * MB)) * 10
        raise CorpusmillError(
            f"--memory {format_size(total)} is too small. Give at least {least}MB."
        )
    return total - base


def _affordable(texts: list[bytes], word_bytes: int) -> Counter[str]:
    """A trainer's memory grows with the distinct words, so cut the sample where they stop fitting.
    Returns the counts of their characters."""
    words: set[bytes] = set()
    characters: Counter[str] = Counter()
    for count, text in enumerate(texts):
        new = set(text.split()) - words
        word_bytes -= sum(map(len, new)) + _WORD_OVERHEAD * len(new)
        if word_bytes < 0 and count:
            del texts[count:]
            break
        words |= new
        characters.update(b"".join(new).decode())
    return characters


def _train(
    texts: list[bytes],
    kind: Kind,
    size: int,
    options: TokenizerOptions,
    work: int,
    console: Console,
) -> tuple[Tokenizer, dict[str, Any]]:
    held_out: list[bytes] = []
    room = min(_HELD_OUT, sum(map(len, texts)) // 20)
    while len(texts) > 1 and room > 0:
        held_out.append(texts.pop())
        room -= len(held_out[-1])
    characters = _affordable(texts, (work * 3 // 4) // _WORD_COST[kind])
    machine.release_freed()
    learnt_from = sum(map(len, texts))
    console.say(f"Training a {kind} tokenizer on {format_size(learnt_from)} of text.")
    trained = kinds.train(
        kind,
        size,
        options.vocabulary,
        options.tokenize.add_token,
        map(bytes.decode, texts),
        characters,
    )
    roles = dict(zip(("cls", "pad", "sep", "unk", "mask"), kinds.specials_of(kind), strict=True))
    config = {f"{role}_token": name for role, name in roles.items()}
    tokenizer = tokenizer_from(options.tokenizer.out, msgspec.json.decode(trained.to_str()), config)
    tokens = unknown = 0
    for text in held_out:
        ids = trained.encode(text.decode(), add_special_tokens=False).ids
        tokens, unknown = tokens + len(ids), unknown + ids.count(tokenizer.info.roles["unk"])
    return tokenizer, {
        "kind": kind,
        "vocab_size": tokenizer.info.vocab_size,
        "sample_bytes": learnt_from,
        "held_out_bytes": sum(map(len, held_out)),
        "bytes_per_token": round(sum(map(len, held_out)) / tokens, 3) if tokens else None,
        "unknown_share": unknown / tokens if tokens else None,
    }


def _tell(report: dict[str, Any], out: Path, size: int, console: Console) -> None:
    console.say(f"Trained {display_path(out)}: {report['kind']}, {report['vocab_size']:,} tokens.")
    if report["vocab_size"] < size:
        console.say(f"  That is fewer than {size:,}, because the text supports no more.")
    if report["bytes_per_token"]:
        console.say(
            f"  On {format_size(report['held_out_bytes'])} of held-out text: "
            f"{report['bytes_per_token']:.2f} bytes a token, {report['unknown_share']:.2%} unknown."
        )
    if report["skipped"]:
        counts = ", ".join(f"{count:,} {why}" for why, count in report["skipped"].items())
        console.say(f"  Skipped records: {counts}. `prepare` lists them.")
