"""From --model, --size and --init to a `transformers` configuration that fits the corpus."""

import json
import re
from pathlib import Path
from typing import Any

import transformers

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._base.settings import suggestion
from corpusmill._rows.settings import ObjectiveName
from corpusmill._tokenize.tokenizer import TokenizerInfo
from corpusmill._train import sizes
from corpusmill._train.families import FAMILIES, BigBird, Family, Longformer, family_of
from corpusmill._train.settings import RecipeSettings

GROWS = ("bert", "roberta", "xlm-roberta")
_INHERITED = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act "
    "type_vocab_size layer_norm_eps hidden_dropout_prob attention_probs_dropout_prob "
    "tie_word_embeddings"
)
_DROPOUT = re.compile(r"(?!classifier|summary).*(dropout(_prob)?|pdrop)")


def weights_of(init: str) -> str:
    """A run stands for its finished model."""
    run = Path(init).expanduser()
    if not (run / RUN_MARKER).exists():
        return str(run) if run.exists() else init
    if not (run / "model").exists():
        raise CorpusmillError(
            f"The run {init} has no finished model yet. Train it to its end first."
        )
    return str(run / "model")


def load(name: str, option: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(weights_of(name), trust_remote_code=False)
    except CorpusmillError:
        raise
    except Exception as error:  # anything from the Hub's client to a configuration's own checks
        choices = f"one of {', '.join(FAMILIES)}, or " if option == "--model" else ""
        raise CorpusmillError(
            f"{option} {name} gives no configuration ({first_line(error)}). Name {choices}a folder "
            f"with a config.json or a model on the Hub.{suggestion(name.lower(), FAMILIES)}"
        ) from None


def _width(config: Any) -> int:
    return int(getattr(config, "hidden_size", 768))


def base_config(settings: RecipeSettings) -> tuple[Any, sizes.Size]:
    """The architecture, and the size whose defaults suit it."""
    family = FAMILIES.get(settings.model or "")
    if settings.init:
        return _from_init(settings, settings.init, family)
    if not settings.model:
        raise CorpusmillError(f"--model is needed: one of {', '.join(FAMILIES)}, or a config.json.")
    if family:
        size = sizes.SIZES[settings.size or "small"]
        config = transformers.AutoConfig.for_model(family.model_type, **family.shape(size))
        config.max_position_embeddings = 0  # `fit` makes it as long as the rows
        _set_dropout(config, 0.0)
        return config, size
    if settings.size:
        raise CorpusmillError(f"{settings.model} has a size of its own. Leave out --size.")
    config = load(settings.model, "--model")
    return config, sizes.nearest(_width(config))


def _from_init(
    settings: RecipeSettings, init: str, family: Family | None
) -> tuple[Any, sizes.Size]:
    source = load(init, "--init")
    size = sizes.nearest(_width(source))
    if settings.size and settings.size != size.name:
        raise CorpusmillError(f"--init {init} decides the model's size. Leave out --size.")
    if isinstance(family, Longformer | BigBird) and source.model_type in GROWS:
        shape = {name: getattr(source, name) for name in _INHERITED.split()}
        config = transformers.AutoConfig.for_model(
            family.model_type, **shape, **family.sparsity(size)
        )
        config.max_position_embeddings = 0
        return config, size
    if (
        settings.model
        and (family or load(settings.model, "--model")).model_type != source.model_type
    ):
        raise CorpusmillError(
            f"--init {init} is a {source.model_type}, and cannot become a {settings.model}. "
            "Leave out --model. Only a BERT or RoBERTa grows, into a Longformer or BigBird."
        )
    return source, size


def objective_of(config: Any, given: ObjectiveName | None) -> ObjectiveName:
    own = family_of(config).objective
    if given and (given == "mlm") != (own == "mlm"):
        raise CorpusmillError(
            f"A {config.model_type} has the objective {own}, not {given}. "
            "Leave out --objective, or choose another --model."
        )
    return given or own


def default_seq_len(config: Any, size: sizes.Size) -> int:
    family = family_of(config)
    room = (getattr(config, "max_position_embeddings", 0) or 0) - family.positions_needed(config, 0)
    return min(family.seq_len(size), room) if room >= 4 else family.seq_len(size)


def fit(config: Any, tokenizer: TokenizerInfo, seq_len: int, settings: RecipeSettings) -> None:
    """Give the configuration the corpus's vocabulary and special ids, and room for a row."""
    family, roles = family_of(config), tokenizer.roles
    config.vocab_size = max(tokenizer.vocab_size, config.vocab_size if settings.init else 0)
    opening = next(iter(tokenizer.prefix), roles.get("bos", tokenizer.eos))
    config.bos_token_id, config.eos_token_id = opening, tokenizer.eos
    # The pad id's embedding gets no gradient, which would be wrong for an EOS that also pads.
    has_pad = family.objective == "mlm" or tokenizer.pad != tokenizer.eos
    config.pad_token_id = tokenizer.pad if has_pad else None
    for name, id in (("cls_token_id", opening), ("sep_token_id", tokenizer.eos)):
        if hasattr(config, name):
            setattr(config, name, id)
    family.check(config, seq_len)
    had = getattr(config, "max_position_embeddings", None)
    needed = family.positions_needed(config, seq_len)
    if had is not None and 0 <= had < needed:
        if settings.init and had and (family.model_type == "gpt2" or not family.model_type):
            raise CorpusmillError(
                f"--init {settings.init} knows {had} positions, too few for --seq-len {seq_len}. "
                "Lower --seq-len."
            )
        config.max_position_embeddings = needed
    if settings.dropout is not None:
        _set_dropout(config, settings.dropout)
    config.dtype = "float32"


def _set_dropout(config: Any, share: float) -> None:
    for name, value in config.to_dict().items():
        if _DROPOUT.fullmatch(name) and isinstance(value, int | float):
            setattr(config, name, float(share))


def stored(config: Any) -> dict[str, Any]:
    """Every value, so that a library with other defaults builds the same model."""
    values: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return {k: v for k, v in values.items() if k not in ("_name_or_path", "transformers_version")}


def restored(values: dict[str, Any]) -> Any:
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(dict(values))
