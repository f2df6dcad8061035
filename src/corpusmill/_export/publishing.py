"""Putting a run's model, tokenizer and card on the Hugging Face Hub, in one commit."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._base.files import display_path, write_json
from corpusmill._base.ownership import MODEL_MARKER
from corpusmill._base.units import first_few
from corpusmill._export.hf import ModelMarker, write_weights
from corpusmill._export.repositories import Repository, text_digest
from corpusmill._export.settings import PublishSettings
from corpusmill._model.building import silence_transformers
from corpusmill._run.card import inherited_metadata
from corpusmill._run.card_files import (
    LICENSE_KEYS,
    copy_of_card,
    read_text,
    split_card,
    write_plot,
    write_text,
)
from corpusmill._run.folder import CARD, Run, parent_of
from corpusmill._run.model_folders import checksums_in
from corpusmill._run.pretrained import RunModel, open_run
from corpusmill._run.recipe import Recipe

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."


def publish(name: str, repo: str, settings: PublishSettings, console: Console) -> dict[str, Any]:
    """Upload the finished model, or else the newest checkpoint's. Return what `--json` prints."""
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise CorpusmillError(
            f"{repo} is no name for a Hub repository. Write owner/name."
        ) from None
    with (
        explain_os_errors(tempfile.gettempdir()),
        silence_transformers(),
        tempfile.TemporaryDirectory() as staging,
    ):
        source, folder = open_run(name), Path(staging, "model")
        if not huggingface_hub.get_token():
            raise CorpusmillError(f"Publishing {repo} needs your Hugging Face account. {_LOG_IN}")
        step = write_weights(folder, source, console)
        try:
            api = huggingface_hub.HfApi()
            url = api.create_repo(repo, private=settings.private or None, exist_ok=True)
            repository = Repository(api, url.repo_id, Path(staging, "downloads"))
            # The Hub leaves a repository that exists as it is.
            if settings.private and not repository.is_private:
                raise CorpusmillError(
                    f"{url.repo_id} exists and is public, so nothing was uploaded. Make it private "
                    "in its settings, name another repository, or leave out --private."
                )
            files = _commit(api, repository, folder, source, step, settings, console)
        except CorpusmillError:
            raise
        except Exception as error:  # The client's errors share no base class.
            status = getattr(getattr(error, "response", None), "status_code", None)
            remedy = _LOG_IN if status in (401, 403) else "The same command tries again."
            raise CorpusmillError(
                f"{repo} could not be published ({first_line(error)}). {remedy}"
            ) from error
    console.say(f"Published the model of step {step:,} at {url}.")
    return {"repo": url.repo_id, "url": str(url), "step": step, "files": files}


def _commit(
    api: Any,
    repository: Repository,
    folder: Path,
    source: RunModel,
    step: int,
    settings: PublishSettings,
    console: Console,
) -> list[str]:
    """Add the card to the folder's files, and put them in place of the run's earlier ones."""
    run = source.run
    card = copy_of_card(run, source.state, step, repository.name, console)
    metadata, text = split_card(card, display_path(run.model / CARD))
    # A licence that was only inherited gives way to one that was set on the Hub.
    license = _license_in(inherited_metadata(source.recipe))
    if _license_in(metadata) == license:
        metadata = _without_license(metadata)
    write_plot(folder, run, step)
    files = checksums_in(folder)
    fresh = ModelMarker(source.state.key, files, text_digest(text), metadata)
    earlier = repository.claim(folder, fresh, card, source.edited_files)
    changed = repository.changed_files(earlier, files)

    # What was set on the Hub stays, unless the run's card has changed that very value since.
    on_hub, edited_text = repository.card(earlier, card)
    new = {key: x for key, x in metadata.items() if x != earlier.card_metadata.get(key)}
    metadata = metadata | on_hub | new
    inherited = _inherited(api, source.recipe)
    if license:
        inherited = _without_license(inherited) | license
    metadata = _completed(metadata, inherited, settings)
    head = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    write_text(folder / CARD, f"---\n{head}---\n{edited_text or text}")
    write_json(folder / MODEL_MARKER, fresh)

    added = sorted({*files, CARD}.difference(changed))
    stale = [name for name in repository.stale_files(earlier, files) if name not in changed]
    operations = [
        *(huggingface_hub.CommitOperationAdd(n, folder / n) for n in (*added, MODEL_MARKER)),
        *map(huggingface_hub.CommitOperationDelete, stale),
    ]
    message = f"Add the model of step {step}"
    api.create_commit(
        repository.name, operations, commit_message=message, parent_commit=repository.commit
    )
    kept = changed if edited_text in (None, text) else [*changed, CARD]
    if kept:
        console.say(
            f"Kept {first_few(kept)} as edited on the Hub. For the run's version of a file, "
            "delete it there and publish again."
        )
    return added


def _completed(
    metadata: dict[str, Any], inherited: dict[str, Any], settings: PublishSettings
) -> dict[str, Any]:
    """The options come first, then what the card says, and last what the model has inherited."""
    if settings.license and settings.license != metadata.get("license"):
        metadata = _without_license(metadata)
        metadata["license"] = settings.license
    if "license" in metadata:
        inherited = _without_license(inherited)
    if languages := (settings.language or "").replace(",", " ").split():
        metadata = metadata | {"language": languages if languages[1:] else languages[0]}
    return metadata | {key: value for key, value in inherited.items() if key not in metadata}


def _inherited(api: Any, recipe: Recipe | None) -> dict[str, Any]:
    """Return the published model that a run goes back to, and the nearest licence on the way."""
    found: dict[str, Any] = {}
    seen = set()
    while recipe and (origin := recipe.start.source):
        if origin in seen:
            break
        seen.add(origin)
        metadata: dict[str, Any] = {}
        parent, recipe = parent_of(recipe), None
        if not os.path.isabs(origin):
            found["base_model"] = origin
            with suppress(RepositoryNotFoundError):
                card_data = api.model_info(origin).card_data
                metadata = card_data.to_dict() if card_data else {}
        else:
            path = Path(origin)
            if parent:
                path, recipe = Run(parent).model, Run(parent).read_state().recipe
            metadata, _ = split_card(read_text(path / CARD), display_path(path / CARD))
        if "license" not in found:
            found |= _license_in(metadata)
    return found


def _license_in(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: metadata[key] for key in LICENSE_KEYS if key in metadata}


def _without_license(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in LICENSE_KEYS}
