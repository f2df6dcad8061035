"""A GPT-2 or Llama as one GGUF file, for llama.cpp and the programs that are built on it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from transformers.pytorch_utils import Conv1D

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors, require
from corpusmill._base.files import (
    display_path,
    read_bytes,
    remove_abandoned,
    rename,
    temporary_name,
)
from corpusmill._base.ownership import refuse_file_of_run
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._run.pretrained import HfModel, Pretrained, RunModel, open_pretrained
from corpusmill._run.saved_tokenizer import chat_stop_ids, chat_template_of
from corpusmill._tokenize.adapting import splits_digits
from corpusmill._tokenize.canonical import Json, steps_of
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

# llama.cpp has no way to be told of these values of a configuration.
_FIXED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_CHECKSUM_KEY, _CHECKSUM_DIGITS = "corpusmill.checksum", 32


class _Array(np.ndarray[Any, Any]):
    """NumPy's own `tofile` does not say why it fails, as on a full disk."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.data)


def export_gguf(name: str, out: str, console: Console) -> dict[str, Any]:
    """Write the file in fp32, which `llama-quantize` makes smaller. Return what `--json` prints."""
    gguf: Any = require("gguf", "gguf", "--format gguf")
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() != ".gguf":
        path /= "model.gguf"
    with explain_os_errors(path), silence_transformers(), torch.random.fork_rng(devices=[]):
        refuse_file_of_run(path)
        _refuse_foreign(path)
        source = open_pretrained(name)
        source.require_language_model()
        is_chat = not isinstance(source, RunModel) or source.corpus.has_chats
        origin = source
        if isinstance(source, RunModel) and source.edited_files:
            source = HfModel(name, "The model", source.run.model)
        _check_architecture(source)
        config, partial = source.config, temporary_name(path)
        writer = gguf.GGUFWriter(partial, config.model_type)
        writer.add_string(_CHECKSUM_KEY, "0" * _CHECKSUM_DIGITS)
        _add_architecture(writer, source, gguf)
        _add_vocabulary(writer, source.tokenizer, config.vocab_size, gguf, console)
        _add_special_ids(writer, source.tokenizer, is_chat)
        model, step, _ = origin.load_language_model(console)
        for tensor_name, tensor in _tensors(model, gguf):
            writer.add_tensor(tensor_name, tensor.contiguous().numpy().view(_Array))
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(path.parent.glob(f"{path.name}*.tmp"))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            _seal(partial)
            _refuse_foreign(path)
            rename(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    console.say(f"Wrote {display_path(path)}.")
    return {"out": str(path), "format": "gguf", "step": step, "files": [path.name]}


def _checksum(path: Path) -> tuple[int, bytes]:
    """Return where a file's checksum lies, and what it must be: that of all the bytes after it."""
    key = _CHECKSUM_KEY.encode()
    # Between a key and its text stand the type and the length, in 12 bytes.
    start = read_bytes(path, 0, 256).find(key) + len(key) + 12
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        file.seek(start + _CHECKSUM_DIGITS)
        while block := file.read(8 << 20):
            hasher.update(block)
    return start, hasher.hexdigest().encode()


def _seal(path: Path) -> None:
    start, checksum = _checksum(path)
    with path.open("r+b") as file:
        file.seek(start)
        file.write(checksum)


def _refuse_foreign(path: Path) -> None:
    """A quantized or edited copy of our file inherits the metadata, but its checksum is wrong."""
    if not path.exists():
        return
    if _CHECKSUM_KEY.encode() in read_bytes(path, 0, 256):
        start, checksum = _checksum(path)
        if read_bytes(path, start, _CHECKSUM_DIGITS) == checksum:
            return
    raise CorpusmillError(
        f"{display_path(path)} exists, and is no GGUF file as `export` wrote it. "
        "Name another --out, or delete that file."
    )


def _check_architecture(source: Pretrained) -> None:
    config = source.config
    activation = getattr(config, "activation_function", getattr(config, "hidden_act", ""))
    rope = getattr(config, "rope_parameters", None) or {}
    is_usual = all(getattr(config, name, value) == value for name, value in _FIXED.items())
    is_usual &= rope.get("rope_type", "default") == "default"
    if activation not in family_of(config).gguf_activations or not is_usual:
        raise CorpusmillError(
            f"--format gguf is for a plain GPT-2 or Llama, and {source.name} is another kind of "
            f"{config.model_type}. Try --format hf, and llama.cpp's converter on that."
        )


def _add_architecture(writer: Any, source: Pretrained, gguf: Any) -> None:
    config = source.config
    writer.add_name(Path(source.name).absolute().name)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    for name, value in family_of(config).gguf_values(config).items():
        getattr(writer, f"add_{name}")(value)


def _add_vocabulary(
    writer: Any, tokenizer: Tokenizer, size: int, gguf: Any, console: Console
) -> None:
    spec, kinds = msgspec.json.decode(tokenizer.json), gguf.TokenType
    if splitter := _bpe_splitter(spec):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        merges = spec["model"]["merges"]
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    elif _is_our_unigram(spec):
        writer.add_tokenizer_model("t5")
        writer.add_tokenizer_pre("default")
        scores = [float(score) for _, score in spec["model"]["vocab"]]
        writer.add_token_scores(scores + [0.0] * (size - len(scores)))
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(False)
        console.warn(
            "llama.cpp has no NFC, and always puts a space before a text. So a prompt gets other "
            "ids there if it has combining accents, or starts with a space."
        )
    else:
        raise CorpusmillError(
            "llama.cpp cannot split text as this model's tokenizer does. It can for byte-level BPE "
            "and Unigram from `corpusmill tokenizer` without --lowercase or --prefix-space, and "
            "for those of GPT-2 and SmolLM. Try --format hf, and llama.cpp's converter on that."
        )
    # A model may have more embeddings than its tokenizer has tokens.
    tokens, types = [f"[PAD{id}]" for id in range(size)], [kinds.UNUSED] * size
    for token, id in vocabulary(spec).items():
        tokens[id], types[id] = token, kinds.NORMAL
    for token in spec["added_tokens"]:
        types[token["id"]] = kinds.CONTROL if token.get("special") else kinds.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)


def _bpe_splitter(spec: Json) -> str | None:
    """Return llama.cpp's name for the way in which a byte-level BPE splits text, if it has one."""
    steps = steps_of(spec.get("pre_tokenizer"))
    if spec.get("normalizer") or "merges" not in spec["model"] or not steps:
        return None
    if steps[-1].get("add_prefix_space") or not steps[-1].get("use_regex", True):
        return None
    if splits_digits(spec):
        return "smollm"
    return "gpt-2" if [step["type"] for step in steps] == ["ByteLevel"] else None


def _is_our_unigram(spec: Json) -> bool:
    steps = steps_of(spec.get("normalizer")) + steps_of(spec.get("pre_tokenizer"))
    is_unigram = isinstance(spec["model"]["vocab"], list)
    return is_unigram and [step["type"] for step in steps] == ["NFC", "Metaspace", "Split"]


def _add_special_ids(writer: Any, tokenizer: Tokenizer, is_chat: bool) -> None:
    info, chat = tokenizer.info, chat_template_of(tokenizer) if is_chat else None
    has_bos = bool(info.prefix)
    if chat and has_bos:  # A chat was trained on only what its template writes.
        ids = vocabulary(msgspec.json.decode(tokenizer.json))
        bos = next(token for token, id in ids.items() if id == info.prefix[0])
        has_bos = chat.text([{"role": "user", "content": "Hello"}]).startswith(bos)
    writer.add_bos_token_id(info.prefix[0] if info.prefix else info.eos or 0)
    writer.add_eos_token_id(info.eos or 0)
    writer.add_add_bos_token(has_bos)
    writer.add_add_eos_token(False)
    if "unk" in info.roles:
        writer.add_unk_token_id(info.roles["unk"])
    if chat:
        writer.add_chat_template(tokenizer.config["chat_template"])
        writer.add_eot_token_id(chat_stop_ids(chat, tokenizer)[0])


def _tensors(model: Any, gguf: Any) -> Iterator[tuple[str, torch.Tensor]]:
    config = model.config
    architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[config.model_type], config.num_hidden_layers)
    transposed = {module.weight for module in model.modules() if isinstance(module, Conv1D)}
    for name, parameter in model.named_parameters():  # A tied head is left out, as it is there.
        tensor = parameter.detach().float()
        if parameter in transposed:
            tensor = tensor.T
        elif "q_proj" in name or "k_proj" in name:
            # `transformers` rotates a head's two halves together, and llama.cpp its neighbours.
            halves = tensor.unflatten(0, (-1, 2, config.head_dim // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor
