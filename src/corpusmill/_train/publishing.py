"""Putting a run's model, tokenizer and card on the Hugging Face Hub, in one commit."""

import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._model.building import silence_transformers
from corpusmill._train.card_edits import without_stamp
from corpusmill._train.card_files import card_of, write_card
from corpusmill._train.exporting import write_weights
from corpusmill._train.pretrained import open_run
from corpusmill._train.settings import PublishSettings

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there."


def publish(name: str, repo: str, settings: PublishSettings, console: Console) -> dict[str, Any]:
    """Upload the finished model, or else the newest checkpoint's. Return what `--json` prints."""
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise CorpusmillError(
            f"{repo} is no name for a Hub repository. Write owner/name."
        ) from None
    with explain_os_errors(name), silence_transformers(), tempfile.TemporaryDirectory() as staging:
        source, folder = open_run(name), Path(staging)
        if not huggingface_hub.get_token():
            raise CorpusmillError(f"Publishing {repo} needs your Hugging Face account. {_LOG_IN}")
        step = write_weights(folder, source, console)
        try:
            api = huggingface_hub.HfApi()
            url = api.create_repo(repo, private=settings.private or None, exist_ok=True)
            # The Hub leaves a repository that exists as it is.
            if settings.private and not api.model_info(url.repo_id).private:
                raise CorpusmillError(
                    f"{url.repo_id} exists and is public, so nothing was uploaded. Make it private "
                    "in its settings, name another repository, or leave out --private."
                )
            card = card_of(source.run, source.state, step, url.repo_id, settings)
            write_card(folder, without_stamp(card), source.run, step)
            files = sorted(folder.iterdir())
            additions = [huggingface_hub.CommitOperationAdd(path.name, path) for path in files]
            api.create_commit(
                url.repo_id, additions, commit_message=f"Add the model of step {step}"
            )
        except CorpusmillError:
            raise
        except Exception as error:  # The client's errors share no base class.
            status = getattr(getattr(error, "response", None), "status_code", None)
            remedy = _LOG_IN if status in (401, 403) else "The same command tries again."
            raise CorpusmillError(
                f"{repo} could not be published ({first_line(error)}). {remedy}"
            ) from error
    console.say(f"Published the model of step {step:,} at {url}.")
    return {"repo": url.repo_id, "url": str(url), "step": step, "files": [p.name for p in files]}
