"""The `cache` commands, which have no Python functions of their own."""

import json
import os
import shlex
from typing import Any

import click

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import cache_folder, display_path
from corpusmill._base.ownership import find_run
from corpusmill._base.settings import parse
from corpusmill._base.units import first_few, format_size, plural
from corpusmill._cli.options import Keywords, command
from corpusmill._store.settings import PruneOptions

app = click.Group("cache", help="List, verify and prune this machine's corpora and runs.")


@command(app, "")
def list_(options: Keywords, as_json: bool) -> dict[str, Any]:
    """List the corpora and runs, with their sizes and last use."""
    from corpusmill._run.inventory import list_runs
    from corpusmill._store.inventory import list_corpora

    corpora, runs = list_corpora(), list_runs()
    if not as_json:
        own = {os.path.join(run["path"], "corpus") for run in runs}  # Their runs stand for these.
        entries = [_describe(corpus) for corpus in corpora if corpus["path"] not in own]
        entries = [*entries, *map(_describe_run, runs)] or ["No corpus has been prepared yet."]
        print(printable("\n\n".join([*entries, f"The cache is {cache_folder()}."])))
    return {"cache": str(cache_folder()), "corpora": corpora, "runs": runs}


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
    return _entry(corpus, facts)


def _describe_run(run: dict[str, Any]) -> str:
    parts = ", ".join(f"{name} {format_size(n)}" for name, n in run["sizes"].items() if n)
    state = run["state"]
    if run["steps"]:
        state += f", at step {run['step']:,} of {run['steps']:,}"
    facts = {"run": state, "ending": " ".join(run["message"].split()), "command": run["command"]}
    facts["size"] = f"{format_size(run['size'])}: {parts}"
    if run["state"] == "finished" and run["sizes"]["checkpoints"]:
        facts["to slim"] = shlex.join(["corpusmill", "cache", "prune", display_path(run["path"])])
    return _entry(run, facts)


def _entry(item: dict[str, Any], facts: dict[str, Any]) -> str:
    facts["last used"] = item["last_used"][:16].replace("T", " ")
    lines = (f"  {name:<10} {fact}" for name, fact in facts.items() if fact)
    return "\n".join([display_path(item["path"]), *lines])


@command(app, "[CORPUS]")
def verify(corpus: str | None, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Check the checksums of one corpus, or of all."""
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


@command(app, "corpus=[CORPUS|RUN]", PruneOptions)
def prune(corpus: str | None, options: Keywords, as_json: bool) -> dict[str, Any]:
    """Delete unused versions, or a finished run's checkpoints.

    With a limit, whole corpora in the cache are deleted too. A RUN keeps its model, and only a run
    that is named is touched.
    """
    from corpusmill._run import slimming
    from corpusmill._store.prune import prune

    settings, console = parse(PruneOptions, options).prune, Console()
    run = find_run(corpus) if corpus else None
    result = slimming.slim(run, settings, console) if run else prune(corpus, settings)
    verb = "Would delete" if result["dry_run"] else "Deleted"
    for entry in result["deleted"]:
        console.say(
            f"{verb} {entry['what']}, {format_size(entry['size'])}: {display_path(entry['path'])}"
        )
        for loss in entry.get("lost", ()):
            console.say(f"  {'Would lose' if result['dry_run'] else 'Lost'}: {loss}.")
    for entry in result["kept"]:
        console.say(f"Kept {display_path(entry['path'])}: {entry['why']}.")
    console.say(f"{verb} {format_size(result['freed'])} in all.")
    if corpus is None:
        slimming.tell_of_runs_to_slim(console)
    return result
