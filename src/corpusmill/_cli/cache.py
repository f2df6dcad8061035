"""The `cache` commands, which have no Python functions of their own."""

import json
from typing import Any

import click

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import cache_folder, display_path
from corpusmill._base.settings import parse
from corpusmill._base.units import first_few, format_size, plural
from corpusmill._cli.options import Keywords, command
from corpusmill._store.settings import PruneOptions

app = click.Group("cache", help="List, verify and prune the corpora on this machine.")


@command(app, "")
def list_(options: Keywords, as_json: bool) -> dict[str, Any]:
    """Show each corpus with its inputs, tokenizer, size and last use."""
    from corpusmill._store.inventory import list_corpora

    corpora = list_corpora()
    if not as_json:
        entries = [_describe(corpus) for corpus in corpora] or ["No corpus has been prepared yet."]
        print(printable("\n\n".join([*entries, f"The cache is {cache_folder()}."])))
    return {"cache": str(cache_folder()), "corpora": corpora}


def _describe(corpus: dict[str, Any]) -> str:
    facts = {"state": corpus["state"]}
    if corpus["state"] == "ready":
        facts = {
            "inputs": first_few([display_path(path) for path in corpus["inputs"]]),
            "tokenizer": corpus["tokenizer"],
            "holds": f"{plural(corpus['documents'], 'document')}, {corpus['tokens']:,} tokens",
        }
    versions = f" in {corpus['versions']} versions" if corpus.get("versions", 0) > 1 else ""
    facts["size"] = format_size(corpus["size"]) + versions
    facts["last used"] = corpus["last_used"][:16].replace("T", " ")
    return "\n".join([display_path(corpus["path"]), *(f"  {k:<10} {v}" for k, v in facts.items())])


@command(app, "[CORPUS]")
def verify(corpus: str | None, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Check every chunk against its checksums, in one corpus or in all."""
    from corpusmill._store import inventory

    console = Console()
    results = [inventory.verify(folder, console) for folder in inventory.named_or_known(corpus)]
    for found in results:
        whole = (
            f"{display_path(found['path'])} is whole: {plural(found['chunks'], 'chunk')} checked."
        )
        console.say("\n".join(found["problems"]) or whole)
    damaged = [display_path(found["path"]) for found in results if found["problems"]]
    result = {"ok": not damaged, "corpora": results}
    if damaged:
        if as_json:
            print(json.dumps(result))
        raise CorpusmillError(
            f"Damage was found in {first_few(damaged)}. "
            "Run the same `corpusmill prepare` again: only damaged chunks are redone."
        )
    if not results:
        console.say("No corpus has been prepared yet.")
    return result


@command(app, "[CORPUS]", PruneOptions)
def prune(corpus: str | None, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Delete old versions that no run uses; with a limit, also whole corpora in the cache."""
    from corpusmill._store.prune import prune

    result, console = prune(corpus, parse(PruneOptions, options).prune), Console()
    verb = "Would delete" if result["dry_run"] else "Deleted"
    for entry in result["deleted"]:
        console.say(
            f"{verb} {entry['what']}, {format_size(entry['size'])}: {display_path(entry['path'])}"
        )
    for entry in result["kept"]:
        console.say(f"Kept {display_path(entry['path'])}: {entry['why']}.")
    console.say(f"{verb} {format_size(result['freed'])} in all.")
    return result
