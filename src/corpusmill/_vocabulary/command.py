"""`tokenizer`: sample the input, train within the memory given, and measure on held-out text."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import display_path, read_optional_json, remove_abandoned, write_json
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import TOKENIZER_MARKER, refuse_foreign, refuse_part_of_run
from corpusmill._base.settings import non_defaults
from corpusmill._base.units import KB, MB, first_few, format_size, parse_size
from corpusmill._read.passed_over import tell_of_passed_over
from corpusmill._read.probe import probe
from corpusmill._read.problems import listing_all_problems
from corpusmill._read.reader import reader_memory
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, Source, find_sources, names_of, paths_of
from corpusmill._shape.chat_templates import given_template
from corpusmill._shape.context import Markers, ShapeContext
from corpusmill._shape.hook import hook_digest
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import RecordShape, Shaper, for_examples, special_tokens_for
from corpusmill._tokenize.tokenizer import Tokenizer, load_tokenizer, tokenizer_from
from corpusmill._vocabulary import choosing, kinds
from corpusmill._vocabulary.sample import SampleFile, Sampler, TextSample, share_to_look_at
from corpusmill._vocabulary.settings import Kind, TokenizerOptions, VocabularySettings

_MAX_HELD_OUT = 1 * MB
_MOST_READERS = 4
_SAMPLE_FILE = ".sample.bin"  # It lies in the folder until the tokenizer does.

# benchmarks/preparing/memory.py checks these allowances.
_PROCESS_MEMORY = 150 * MB
_MIN_WORK_MEMORY = 100 * MB  # The sample gets a quarter of the work memory, the trainer the rest.
# A trainer takes so many bytes of memory for each byte of the distinct words.
_WORD_COST = {"bpe": 150, "wordpiece": 150, "unigram": 200}
_WORD_OVERHEAD = 3  # Each word costs as much as if it were so many bytes longer.


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec:
    """A tokenizer to train: from which text, how, and into which folder."""

    inputs: Inputs
    out: str
    vocabulary: VocabularySettings
    added_tokens: tuple[str, ...]
    seed: int
    read: ReadSettings
    shape: ShapeSettings
    memory: int | None  # By default it is a quarter of the machine's.
    stops_at_bad_record: bool
    source: choosing.Source | None = None  # If this suits the text, none is trained.

    def __post_init__(self) -> None:
        if self.shape.ids_key:
            raise CorpusmillError(
                "--ids-key gives no text to train a tokenizer on. Give --tokenizer."
            )
        least = kinds.min_vocab_size(self.kind, len(self.added_tokens))
        if self.vocab_size < least and (not self.source or self.source.may_replace):
            raise CorpusmillError(
                f"--vocab-size {self.vocab_size} is too small for {self.kind}. "
                f"Give at least {least}."
            )

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser().absolute()

    @property
    def kind(self) -> Kind:
        return self.vocabulary.kind or "bpe"

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.vocab_size or 32000

    @property
    def sample_size(self) -> int:
        return parse_size(self.vocabulary.sample_size, "--sample-size")


class _Provenance(msgspec.Struct):
    """What a tokenizer was trained from. The marker file in its folder holds this."""

    key: str = ""  # This is a digest of the options.
    stamps: str = ""  # This is a digest of the sources' paths, sizes and stamps.
    names: list[str] = []
    size: int = 0  # The sources had so many bytes in all.
    identity: str = ""
    chat_template: Any = None  # It came from the source.
    report: dict[str, Any] = {}


def train_tokenizer(inputs: Inputs, options: TokenizerOptions, console: Console) -> dict[str, Any]:
    """Do the command, and return what `--json` prints."""
    vocabulary, source = options.vocabulary, None
    if trim := options.tokenizer.trim:
        if vocabulary.asks_for_new:
            raise CorpusmillError(
                "--trim keeps a tokenizer's way of cutting text. Leave out --kind, --lowercase "
                "and --prefix-space."
            )
        trained = load_tokenizer(trim, options.tokenize.add_token)
        source = choosing.Source(trained, vocabulary.vocab_size, may_replace=False)
    spec = TokenizerSpec(
        inputs=inputs,
        out=options.tokenizer.out,
        vocabulary=vocabulary,
        added_tokens=options.tokenize.add_token,
        seed=options.tokenizer.seed,
        read=options.read,
        shape=options.shape,
        memory=options.job.memory,
        stops_at_bad_record=options.job.on_error == "stop",
        source=source,
    )
    return ensure_tokenizer(spec, console)


def ensure_tokenizer(spec: TokenizerSpec, console: Console, in_run: bool = False) -> dict[str, Any]:
    """Train a tokenizer unless it is up to date, and return its report.

    One that lies `in_run` is up to date even if the input has been remounted or edited since, as
    long as it has the same names and about the same size.
    """
    inputs, out = spec.inputs, spec.folder
    with explain_os_errors(out):
        if not in_run:
            refuse_part_of_run(out)
        refuse_foreign(out, TOKENIZER_MARKER, "a tokenizer that corpusmill trained")
        found = find_sources(inputs, spec.read)
        sources = found.sources
        now = _Provenance(
            key=_key(spec),
            stamps=digest([(s.path + s.query_key, s.size, s.stamp) for s in sources]),
            names=names_of(inputs),
            size=sum(source.size for source in sources),
        )
        earlier = read_optional_json(out / TOKENIZER_MARKER, _Provenance) or _Provenance()
        if in_run:
            is_same_text = (
                earlier.names == now.names and earlier.size / 2 <= now.size <= earlier.size * 2
            )
        else:
            is_same_text = earlier.stamps == now.stamps and all(s.stamp for s in sources)
        is_usable = is_same_text and _is_intact(out, earlier)
        # A tokenizer that is up to date for the options as they were given spares the probe.
        if not (is_usable and earlier.key == now.key):
            spec = replace(spec, shape=_probed_shape(spec, sources))
            now.key = _key(spec)
        if is_usable and earlier.key == now.key:
            console.say(f"The tokenizer in {display_path(out)} is up to date.")
            if reason := earlier.report.get("reason"):
                console.say(reason)
            return earlier.report | {"tokenizer": str(out), "up_to_date": True}
        if not in_run:
            _refuse_edited(out, earlier)
        work_memory = _work_memory(spec, sources)
        file = _sample_file(spec, now, sources, work_memory, in_run)
        sampler = _draw_sample(spec, sources, work_memory, file, console)
        texts = sampler.sample.take()
        if not texts:
            raise CorpusmillError(
                f"{first_few(paths_of(inputs))} holds no text. Check the files and the field."
            )
        tokenizer, report, is_cut = _make(texts, spec, work_memory * 3 // 4, console)
        asked = min(sampler.text_bytes, spec.sample_size)
        is_cut |= work_memory // 4 < asked
        report |= {"text_bytes": sampler.text_bytes, "skipped": dict(sampler.sample.skipped)}
        # If the call is killed while it saves, the folder is marked as ours but as out of date.
        write_json(out / TOKENIZER_MARKER, _Provenance())
        tokenizer.save(out)
        now.identity, now.report = tokenizer.info.identity, report
        now.chat_template = tokenizer.config.get("chat_template")
        (out / _SAMPLE_FILE).unlink(missing_ok=True)
        write_json(out / TOKENIZER_MARKER, now)
    _print_summary(report, spec, console)
    if is_cut:
        share = report["sample_bytes"] / report["text_bytes"]
        console.say(
            f"  To fit --memory, it learnt from {share:.1%} of the text. Give more for more."
        )
    if not in_run:  # `pretrain` goes on to prepare the text, and says it then.
        tell_of_passed_over(dict(found.passed_over), len(sources), console)
    return report | {"tokenizer": str(out), "up_to_date": False}


def _key(spec: TokenizerSpec) -> str:
    """Hash the options that decide the tokenizer. Stored tokenizers hold this, so it is frozen."""
    source = spec.source
    return digest(
        _settings_key(spec.vocabulary),
        spec.added_tokens,
        spec.seed,
        non_defaults(spec.read),
        non_defaults(spec.shape),
        spec.shape.hook and hook_digest(spec.shape.hook),
        *([source.tokenizer.info.identity, source.vocab_size] if source else []),
    )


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
    if settings.prefix_space:
        fields["prefix_space"] = True
    return msgspec.Raw(msgspec.json.encode(fields))  # `digest` would sort the names.


def _is_intact(out: Path, earlier: _Provenance) -> bool:
    """Tell whether the folder still holds the tokenizer that was trained."""
    try:
        return load_tokenizer(str(out)).info.identity == earlier.identity
    except CorpusmillError:
        return False


def _refuse_edited(out: Path, earlier: _Provenance) -> None:
    """A tokenizer that does not load is damaged. One that loads and differs is the user's work."""
    try:
        found = load_tokenizer(str(out))
    except CorpusmillError:
        return
    now = found.info.identity, found.config.get("chat_template")
    if earlier.identity and now != (earlier.identity, earlier.chat_template):
        raise CorpusmillError(
            f"The tokenizer in {display_path(out)} was edited after it was trained, and training "
            "would replace it. Name another --out, or delete that folder."
        )


def _probed_shape(spec: TokenizerSpec, sources: list[Source]) -> ShapeSettings:
    """If the options do not tell what the records are, look whether they are examples."""
    if not RecordShape.of(spec.shape, spec.inputs).wanted().leaves_text_to_be_found:
        return spec.shape
    examples = probe(sources, spec.read, stops_at_bad_record=spec.stops_at_bad_record)
    return for_examples(spec.shape, examples) if examples else spec.shape


def _work_memory(spec: TokenizerSpec, sources: list[Source]) -> int:
    """Return what is left of --memory for the sample and the trainer."""
    fixed, total = _PROCESS_MEMORY + reader_memory(sources, spec.read), spec.memory
    fixed += spec.source.tokenizer.memory if spec.source else 0
    if total is None:
        return max(machine.memory() // 4 - fixed, _MIN_WORK_MEMORY)
    if total < fixed + _MIN_WORK_MEMORY:
        megabytes = 10 * math.ceil((fixed + _MIN_WORK_MEMORY) / (10 * MB))
        raise CorpusmillError(
            f"--memory {format_size(total)} is too small. Give at least {megabytes}MB."
        )
    return total - fixed


def _sample_file(
    spec: TokenizerSpec, now: _Provenance, sources: list[Source], work_memory: int, in_run: bool
) -> SampleFile | None:
    """In a run, as for a finished tokenizer, a remount does not count as a change of the text."""
    if not all(source.open and (in_run or source.stamp) for source in sources):
        return None
    out = spec.folder

    def claim_folder() -> None:
        if not (out / TOKENIZER_MARKER).exists():
            write_json(out / TOKENIZER_MARKER, _Provenance())

    remove_abandoned(out.glob("*.tmp"))
    text = [now.names, [source.size for source in sources]] if in_run else now.stamps
    key = digest(now.key, text, min(spec.sample_size, work_memory // 4), spec.stops_at_bad_record)
    return SampleFile(out / _SAMPLE_FILE, key, claim_folder)


def _draw_sample(
    spec: TokenizerSpec,
    sources: list[Source],
    work_memory: int,
    file: SampleFile | None,
    console: Console,
) -> Sampler:
    size = spec.sample_size
    if size < 10 * KB:
        raise CorpusmillError(f"--sample-size {size} is in bytes, and too few. Write it like 50MB.")
    sample = TextSample(min(size, work_memory // 4), spec.seed)
    shape = RecordShape.of(spec.shape, spec.inputs)
    share, shaper = share_to_look_at(sources, size), _shaper(shape, spec)
    sampler = Sampler(sample, spec.read, shape.wanted(), shaper, spec.stops_at_bad_record, share)
    # Further readers use the memory that the trainer needs only later.
    fitting = 1 + work_memory // 2 // reader_memory(sources, spec.read)
    readers = min(fitting, machine.cores(), _MOST_READERS) if share < 1 else 1
    with listing_all_problems(sources, spec.read, shape.wanted(), spec.stops_at_bad_record):
        sampler.fill(sources, readers, file, console)
    return sampler


def _shaper(shape: RecordShape, spec: TokenizerSpec) -> Shaper:
    """There is no tokenizer yet, so a chat without a template gets one that adds little text."""
    special = (
        *kinds.special_tokens_of(spec.kind),
        *spec.added_tokens,
        *special_tokens_for(shape.settings),
    )
    markers = Markers([{"id": 0, "content": token, "special": True} for token in special])
    chat_template = given_template(shape.settings.chat_template or "plain")
    config = {"chat_template": chat_template, "bos_token": "", "eos_token": ""}
    image_dir, limit = shape.image_dir or "", spec.read.record_limit
    return shape.shaper(ShapeContext(None, config, markers, False, image_dir, limit))


def _make(
    texts: list[bytes], spec: TokenizerSpec, memory: int, console: Console
) -> tuple[Tokenizer, dict[str, Any], bool]:
    """Return the tokenizer, its report, and whether `texts` was shortened to fit the memory."""
    held_out = _hold_out(texts)
    count, tokenizer = len(texts), None
    report: dict[str, Any] = {}
    if spec.source:
        tokenizer, reason = choosing.choose(spec.source, texts, held_out)
        report = {"reason": reason, "is_new": not tokenizer}
        console.say(reason)
    tokenizer = tokenizer or _train(texts, spec, memory, console)
    fit = choosing.measure(tokenizer, held_out)
    report |= {
        "kind": tokenizer.info.kind.lower(),
        "vocab_size": tokenizer.info.vocab_size,
        "sample_bytes": sum(map(len, texts)),
        "held_out_bytes": sum(map(len, held_out)),
        "bytes_per_token": fit and round(fit.bytes_per_token, 3),
        "unknown_share": fit and fit.unknown_share,
    }
    return tokenizer, report, len(texts) < count


def _train(texts: list[bytes], spec: TokenizerSpec, memory: int, console: Console) -> Tokenizer:
    kind, source = spec.kind, spec.source
    characters = _shorten_to_fit(texts, memory // _WORD_COST[kind])
    machine.release_freed()
    console.say(f"Training a {kind} tokenizer on {format_size(sum(map(len, texts)))} of text.")
    added = spec.added_tokens + (source.chat_tokens if source else ())
    training = kinds.Training(spec.vocab_size, added, map(bytes.decode, texts), characters)
    trained = kinds.train(kind, spec.vocabulary, training)
    roles = kinds.special_tokens_of(kind)._asdict()
    config = {f"{role}_token": token for role, token in roles.items()}
    if source and (template := source.tokenizer.config.get("chat_template")):
        config["chat_template"] = template
    return tokenizer_from(spec.out, msgspec.json.decode(trained.to_str()), config)


def _hold_out(texts: list[bytes]) -> list[bytes]:
    """Take about a twentieth of the sample off its end, to measure the tokenizer on."""
    held_out = []
    room = min(_MAX_HELD_OUT, sum(map(len, texts)) // 20)
    while len(texts) > 1 and room > 0:
        held_out.append(texts.pop())
        room -= len(held_out[-1])
    return held_out


def _shorten_to_fit(texts: list[bytes], max_word_bytes: int) -> Counter[str]:
    """End the sample where its distinct words, with which a trainer's memory grows, stop fitting.

    Return the counts of the characters in the words that are left.
    """
    words: set[bytes] = set()
    characters: Counter[str] = Counter()
    word_bytes = 0
    for index, text in enumerate(texts):
        new_words = set(text.split()) - words
        word_bytes += sum(map(len, new_words)) + _WORD_OVERHEAD * len(new_words)
        if word_bytes > max_word_bytes and index > 0:
            del texts[index:]
            break
        words |= new_words
        characters.update(b"".join(new_words).decode())
    return characters


def _print_summary(report: dict[str, Any], spec: TokenizerSpec, console: Console) -> None:
    is_new, size = report.get("is_new", True), report["vocab_size"]
    done = "Trained" if is_new else "Saved"
    console.say(f"{done} {display_path(spec.folder)}: {report['kind']}, {size:,} tokens.")
    if is_new and size < spec.vocab_size:
        console.say(f"  That is fewer than {spec.vocab_size:,}, because the text supports no more.")
    if report["bytes_per_token"]:
        console.say(
            f"  On {format_size(report['held_out_bytes'])} of held-out text: "
            f"{report['bytes_per_token']:.2f} bytes a token, {report['unknown_share']:.2%} unknown."
        )
    if report["skipped"]:
        counts = ", ".join(f"{count:,} {why}" for why, count in report["skipped"].items())
        console.say(f"  Skipped records: {counts}. `prepare` lists them.")
