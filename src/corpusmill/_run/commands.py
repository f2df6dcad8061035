"""The commands that made a run, and options.yaml, the --config file that makes another like it.

The state holds both, so every checkpoint has a copy, and the file is only written from that. It has
the options that were given and not the defaults that followed, since other data wants other ones.

The options are the first call's, with paths as they were typed. The length is the last that was
asked for. If that has changed, other than from --steps to --steps, the file also has the batch size
and the warm-up that the first length chose, and the validation rows of a repeat may differ.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from corpusmill._base.console import Console, printable
from corpusmill._base.files import display_path, read_bytes, write_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted
from corpusmill._base.settings import Options, as_words, settings_of
from corpusmill._read.objects import PythonRecords
from corpusmill._read.sources import absolute, storable
from corpusmill._run.folder import Commands, Run, RunState
from corpusmill._run.recipe import LENGTHS

# These belong to one call or one machine, and not to what is trained.
_OF_A_CALL = {"out", "finish", "dry_run", "time_limit", "trust_sizes", "tensorboard", "wandb"}
_OF_A_MACHINE = {"device", "device_memory", "parallel", "rank_timeout", "workers", "ray"}
# Under --init, the trained model decides these.
_OF_A_START = {"model", "size", "init", "transfer", "branch", "tokenizer"}
_OF_A_VOCABULARY = {"kind", "vocab_size", "lowercase", "prefix_space", "sample_size"}

_OTHER_DATA = {"train": "CORPUS", "pretrain": "INPUT", "finetune": "FILE"}
_SECRET = re.compile(r"(api|access|private)[-_]?key|(^|[-_])token$|secret|passw", re.IGNORECASE)
_STAMP = "# corpusmill keeps this file up to date until you edit it: "
_NOT_IN_A_COMMENT = re.compile("[\n\u2028\u2029\ufffe\uffff]")


class Invocation(NamedTuple):
    """A call, whether it came from the command line or from Python."""

    name: str
    arguments: dict[str, Any]  # They go by their keys in a --config file.
    options: Options
    has_functions: bool = False  # Some of `where` are functions.


def note_call(run: Run, state: RunState, call: Invocation, length: str | None) -> None:
    """Add a call that is about to train. Once the run has saved, only its length can change."""
    new = _commands_of(call)
    if not run.has_saved(state):
        state.commands = new
    elif kept := state.commands:
        if new.lines != kept.lines[-1:]:
            kept.lines += new.lines
        if length and not dict(call.options.written).get("finish"):
            _change_length(kept.options, length, new.options[length], state)


def _change_length(options: dict[str, Any], name: str, value: Any, state: RunState) -> None:
    was = next((length for length in LENGTHS if length in options), None)
    if options.get(name) == value or (was == "budget" and name != was):
        return  # Without its budget, the file would describe a model of another size.
    options.pop(was or name, None)
    options[name] = value
    if name != "budget" and not was == name == "steps":
        # These followed from the first length, and would follow otherwise from this one.
        assert state.recipe
        options["batch_size"] = state.recipe.data.batch_size
        options["warmup_steps"] = state.recipe.schedule.warmup_steps
        if every := state.recipe.validation.every:
            options.setdefault("eval_every", every)


def _commands_of(call: Invocation) -> Commands:
    """Describe a call as if it were a run's first, with no secret."""
    caveats = []

    def public(name: str, value: Any, is_path: bool) -> Any:
        if isinstance(value, list | tuple):
            return [public(name, item, is_path) for item in value]
        if not isinstance(value, str) or not (is_path or name in ("hook_arg", "ray")):
            return value
        if name == "hook_arg" and _SECRET.search(key := value.partition("=")[0]):
            caveats.append(f"The hook's argument {key} looks like a secret. Give it again.")
            return f"{key}="
        if redacted(value) != value:
            caveats.append(f"A URL in {name} has lost its query or its login. Give it again.")
        return storable(value) if is_path else redacted(value)

    arguments = {}
    for name, value in call.arguments.items():
        if isinstance(value, PythonRecords):
            caveats.append("The input was records in Python, so it is not named here.")
        else:
            arguments[name] = public(name, value, is_path=True)
    if call.has_functions:
        caveats.append("A function in `where` chose documents too. Give it again, from Python.")
    paths = {setting.name for setting in settings_of(type(call.options)) if setting.traits.is_path}
    given = {name: public(name, value, name in paths) for name, value in call.options.written}
    options = {name: v for name, v in given.items() if name not in _OF_A_CALL | _OF_A_MACHINE}
    line, folder = _line(call.name, arguments, given), storable(str(Path.cwd()))
    return Commands(call.name, folder, [line], arguments, options, list(dict.fromkeys(caveats)))


def _line(name: str, arguments: dict[str, Any], options: dict[str, Any]) -> str:
    words = [word for v in arguments.values() for word in (v if isinstance(v, list) else [v])]
    flags = as_words({name: value for name, value in options.items() if value is not False})
    return shlex.join(["corpusmill", name, *(words or [_OTHER_DATA[name]]), *flags])


def command_from_model(run: Run, state: RunState, call: Invocation, out: str, steps: int) -> str:
    """Return the command for a new run that reads this call's data, and starts from the model."""
    now = _commands_of(call)
    first = state.commands if state.commands and state.commands.name == call.name else now
    options, inputs = first.options | now.options, now.arguments.get("inputs", ())
    # `pretrain` takes a corpus as its input only in the run that has it.
    is_own_corpus = list(map(absolute, inputs)) == [str(run.corpus)]
    arguments = first.arguments if is_own_corpus else now.arguments
    dropped = _OF_A_START | _OF_A_VOCABULARY | set(LENGTHS)
    options = {name: value for name, value in options.items() if name not in dropped}
    own = {name: value for name, value in call.options.written if name in ("device", "parallel")}
    own |= {"steps": steps} if steps else {}
    return _line(call.name, arguments, {"init": str(run)} | options | own | {"out": out})


def write_options(run: Run, state: RunState, console: Console) -> None:
    """Write options.yaml, unless the user has made that file their own."""
    if not state.commands:
        return
    text = _options_file(run, state.commands)
    found = read_bytes(run.options).decode(errors="replace") if run.options.exists() else ""
    body, _, stamp = found.partition(_STAMP)
    stamp_now = digest(text) + "\n"
    if not found.strip("\0") or stamp == digest(body) + "\n":
        write_bytes(run.options, (text + _STAMP + stamp_now).encode())
    elif not stamp.startswith(stamp_now):
        console.warn(
            f"{display_path(run.options)} has changes of yours, so it stays as it is and may not "
            "describe the run. Rename it, and the run's command writes a new one."
        )


def _options_file(run: Run, commands: Commands) -> str:
    import yaml

    # The run may have moved since, so it is named as the first call's folder would see it.
    def seen(path: Path) -> str:
        is_within = path.is_relative_to(commands.folder)
        return storable(str(path.relative_to(commands.folder) if is_within else path))

    *others, _ = commands.arguments.values() if commands.name == "finetune" else [None]
    again = [commands.name, *others, _OTHER_DATA[commands.name], "--config", seen(run.options)]
    notes = [
        f"This run was made in {commands.folder}, where these paths start, by:",
        *(f"  {line}" for line in commands.lines),
        "To make another like it, on other data:",
        f"  {shlex.join(['corpusmill', *again, '--out', 'NEW'])}",
        *commands.caveats,
    ]
    values = commands.arguments | commands.options
    keys = {name.replace("_", "-"): value for name, value in values.items()}
    # Only between double quotes does YAML keep every kind of line break as it is.
    is_plain = all(str(item).isprintable() for item in _items(keys.values()))
    return "".join(map(_comment, notes)) + yaml.safe_dump(
        keys, sort_keys=False, allow_unicode=True, default_style=None if is_plain else '"'
    )


def _items(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list) else [value]


def _comment(text: str) -> str:
    return f"# {_NOT_IN_A_COMMENT.sub(lambda match: ascii(match[0])[1:-1], printable(text))}\n"
