"""Write src/corpusmill/_keywords.pyi, through which editors and type checkers see the options.

They cannot run the code that collects a command's settings, so they get a `TypedDict` for each
function. `make keywords` runs this, and a test fails when the file is out of date.
"""

import inspect
import subprocess
import sys
import types
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import corpusmill
from corpusmill import _api
from corpusmill._base.settings import BYTES, SECONDS, Options, Setting, settings_of
from corpusmill._rows.settings import RowOptions

TARGET = Path(corpusmill.__file__).with_name("_keywords.pyi")
HEADER = '''"""The keyword options of the public functions, for editors and type checkers.

scripts/keywords.py writes this file from the settings. Change those, and run `make keywords`.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict
'''
FUNCTIONS: dict[str, tuple[Any, type[Options]]] = {
    "Prepare": (_api.prepare, _api.PrepareOptions),
    "Tokenizer": (_api.train_tokenizer, _api.TokenizerOptions),
    "Rows": (corpusmill.Corpus.rows, RowOptions),
    "Curate": (_api.curate, _api.CurateOptions),
    "Show": (_api.show, _api.ShowOptions),
    "View": (_api.view, _api.ViewOptions),
    "Export": (_api.export, _api.ExportOptions),
    "Cerebras": (_api.cerebras, _api.CerebrasOptions),
    "Train": (_api.train, _api.TrainOptions),
    "Pretrain": (_api.pretrain, _api.PretrainOptions),
    "Eval": (_api.eval, _api.EvalOptions),
    "Finetune": (_api.finetune, _api.FinetuneOptions),
    "Search": (_api.search, _api.SearchOptions),
    "Doctor": (_api.doctor, _api.DoctorOptions),
    "Sample": (_api.sample, _api.SampleOptions),
    "Chat": (_api.chat, _api.ChatOptions),
    "Publish": (_api.publish, _api.PublishOptions),
}


def spelt_out(annotation: Any) -> list[str]:
    """Return the members of a type's union as source code, without None."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return spelt_out(members[0])
    if origin in (Union, types.UnionType):
        return [text for member in members for text in spelt_out(member)]
    if origin is Literal:
        return [f"Literal{list(members)}"]
    if origin is tuple:
        return [f"Sequence[{members[0].__name__}]"]  # One string is such a sequence too.
    return [] if annotation is types.NoneType else [annotation.__name__]


def accepted_type(setting: Setting) -> str:
    """A caller may give more kinds of value than the parsed setting holds."""
    if quantity := setting.traits.quantity:
        members = {BYTES: ["str", "int"], SECONDS: ["str"]}.get(quantity, ["str", "int"])
    else:
        members = spelt_out(setting.type)
    if setting.traits.is_path and members == ["Sequence[str]"]:
        members = ["Sequence[str | PathLike[str]]"]
    if setting.traits.is_path:
        members.append("PathLike[str]")
    if setting.name == "where":  # The public functions take functions out before they parse.
        members = ["Sequence[str | Callable[[Any], object]]", "Callable[[Any], object]"]
    if setting.name == "field":
        members.append("Mapping[str, str]")
    return " | ".join([*members, "None"])


def source() -> str:
    """Functions that take the same part of a group share a base class for it."""
    bases: dict[str, str] = {}  # It maps a class's body to its name.
    classes = []
    for name, (function, kind) in FUNCTIONS.items():
        parameters = inspect.getfullargspec(function).args
        settings = [setting for setting in settings_of(kind) if setting.name not in parameters]
        own = []
        for group, members in groupby(settings, lambda setting: setting.group):
            body = "".join(f"    {n}: {accepted_type(s)}\n" for s in members for n in s.names)
            base = "_" + group.__name__.removesuffix("Settings")
            own.append(bases.setdefault(body, base + f"Of{name}" * (base in bases.values())))
        classes.append(f"class {name}Keywords({', '.join(own)}): ...\n")
    shared = [f"class {name}(TypedDict, total=False):\n{body}" for body, name in bases.items()]
    return subprocess.run(
        [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)],
        input="\n".join([HEADER, *shared, *classes]),
        capture_output=True,
        text=True,
        check=True,
    ).stdout


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8")
