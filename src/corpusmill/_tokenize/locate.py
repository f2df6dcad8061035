"""Finding a tokenizer's files: on disk, in the Hugging Face cache, or on the Hub."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from corpusmill._base.errors import CorpusmillError, UnreachableError, first_line

_SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")
_FORMS = "Give a Hub name such as openai-community/gpt2, a folder or a tokenizer.json."
_CONVERT = (
    "If it has only vocab.txt, merges.txt or a SentencePiece model, convert it once with "
    "transformers: AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
)


class SlowTokenizerError(CorpusmillError):
    """The tokenizer has no tokenizer.json."""


def locate(name: str) -> Path:
    """The tokenizer.json that a name stands for. Its side files lie beside it."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if (path / "tokenizer.json").is_file():
        return path / "tokenizer.json"
    if path.is_dir():
        raise SlowTokenizerError(f"The tokenizer folder {name} has no tokenizer.json. {_CONVERT}")
    match = _HUB_NAME.fullmatch(name)
    if not match or name.endswith(".json"):
        raise CorpusmillError(f"The tokenizer {name} does not exist. {_FORMS}")
    repo, revision = match[1], match[2] or "main"
    return _cached(repo, revision) or _download(repo, revision)


def _cached(repo: str, revision: str) -> Path | None:
    """Follows the cache's documented layout: importing the downloader costs 0.2 s."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    with suppress(OSError):
        revision = (root / "refs" / revision).read_text().strip()
    snapshot = root / "snapshots" / revision
    whole = all((snapshot / file).is_file() for file in ("tokenizer.json", _SIDE_FILES[0]))
    return snapshot / "tokenizer.json" if whole else None


def _download(repo: str, revision: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        path = Path(hf_hub_download(repo, "tokenizer.json", revision=revision))
        for file in _SIDE_FILES:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(repo, file, revision=revision)
        return path
    except errors.GatedRepoError:
        raise CorpusmillError(
            f"The tokenizer {repo} is gated. Accept its terms on the Hub and run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise CorpusmillError(
            f"The tokenizer {repo} (revision {revision}) is neither a path here nor on the Hub. "
            f"{_FORMS} For a private one, run `hf auth login`."
        ) from None
    except Exception as error:  # the client's network errors share no base class
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, OSError):
            raise SlowTokenizerError(f"{repo} has no tokenizer.json. {_CONVERT}") from None
        raise UnreachableError(
            f"The tokenizer {repo} is not a path here and could not be fetched from the Hub "
            f"({first_line(error.__cause__ or error)}). Check its name and the connection. {_FORMS}"
        ) from None
    finally:
        logger.setLevel(level)
