"""A GPT-2 or Llama as one GGUF file, for llama.cpp and the programs that are built on it."""

import json
import shlex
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
from corpusmill._base.units import format_size
from corpusmill._device.devices import keeping_generators
from corpusmill._export.ollama import Prompting, model_name, write_modelfile
from corpusmill._export.settings import GgufType
from corpusmill._generate.loaded import USUAL_TEMPERATURE
from corpusmill._generate.settings import WritingSettings
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._run.pretrained import HfModel, Pretrained, RunModel, open_pretrained
from corpusmill._run.saved_tokenizer import chat_stop_ids, chat_template_of
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._tokenize.adapting import splits_digits
from corpusmill._tokenize.canonical import Json, steps_of
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary

# llama.cpp has no way to be told of these values of a configuration.
_FIXED = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_CHECKSUM_KEY, _CHECKSUM_DIGITS = "corpusmill.checksum", 32
_FILE_TYPES = {"f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0", "f32": "ALL_F32"}


class _Array(np.ndarray[Any, Any]):
    """NumPy's own `tofile` does not say why it fails, as on a full disk."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.data)


def export_gguf(name: str, out: str, kind: GgufType, console: Console) -> dict[str, Any]:
    """Write the file, and a Modelfile for Ollama beside it. Return what `--json` prints."""
    gguf: Any = require("gguf", "gguf", "--format gguf")
    path = Path(out).expanduser().absolute()
    title = model_name(path.stem)
    if path.suffix.lower() != ".gguf":
        path /= "model.gguf"
    with explain_os_errors(path), silence_transformers(), keeping_generators():
        refuse_file_of_run(path)
        _refuse_foreign(path)
        origin = source = open_pretrained(name)
        source.require_language_model()
        template = source.prompt_template
        is_chat = source.corpus.has_chats if isinstance(source, RunModel) else not template
        if isinstance(source, RunModel) and source.edited_files:
            source = HfModel(name, "The model", source.run.model)
        _check_architecture(source)
        config, tokenizer, partial = source.config, source.tokenizer, temporary_name(path)
        chat = chat_template_of(tokenizer) if is_chat else None
        writer = gguf.GGUFWriter(partial, config.model_type)
        writer.add_string(_CHECKSUM_KEY, "0" * _CHECKSUM_DIGITS)
        _add_architecture(writer, source, kind, gguf)
        tokens = _add_vocabulary(writer, tokenizer, config.vocab_size, gguf, console)
        bos = _add_special_ids(writer, tokenizer, tokens, chat)
        model, step, _ = origin.load_language_model(console)
        learns_answers = isinstance(origin, RunModel) and origin.recipe.learns_answers
        sampling = _add_sampling(writer, model.generation_config, learns_answers)
        for tensor_name, tensor in _tensors(model, gguf):
            _add_tensor(writer, tensor_name, tensor.contiguous().numpy(), kind, gguf)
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
        console.say(f"Wrote {display_path(path)}: {kind}, {format_size(path.stat().st_size)}.")
        stop_ids = [tokenizer.info.eos or 0, *(tokenizer.info.markers if template else ())]
        stops = [tokens[id] for id in (chat_stop_ids(chat, tokenizer) if chat else stop_ids)]
        parameters = {"num_ctx": config.max_position_embeddings} | sampling
        prompting = Prompting(chat, template, bos, stops, parameters)
        modelfile = write_modelfile(path, prompting, console)
    console.say(_next_commands(path, modelfile, title, bool(chat)))
    files = [each.name for each in (path, modelfile) if each]
    return {"out": str(path), "format": "gguf", "step": step, "files": files}


def _next_commands(path: Path, modelfile: Path | None, title: str, is_chat: bool) -> str:
    lines, file = [], shlex.quote(display_path(path))
    if modelfile:
        create = f"ollama create {title} -f {shlex.quote(display_path(modelfile))}"
        lines += ["To run it with Ollama:", f"  {create}", f"  ollama run {title}"]
    command = "llama-cli -m {}" if is_chat else 'llama-completion -m {} -p "Some text" -n 50'
    return "\n".join([*lines, "To run it with llama.cpp:", f"  {command.format(file)}"])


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


def _add_architecture(writer: Any, source: Pretrained, kind: GgufType, gguf: Any) -> None:
    config = source.config
    writer.add_name(Path(source.name).absolute().name)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[kind]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    for name, value in family_of(config).gguf_values(config).items():
        getattr(writer, f"add_{name}")(value)


def _add_vocabulary(
    writer: Any, tokenizer: Tokenizer, size: int, gguf: Any, console: Console
) -> list[str]:
    """Return the tokens, in the order of their ids."""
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
    return tokens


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


def _add_special_ids(
    writer: Any, tokenizer: Tokenizer, tokens: list[str], chat: ChatTemplate | None
) -> str:
    """Return the BOS that llama.cpp is told to put before every prompt, if there is one."""
    info, eos = tokenizer.info, tokenizer.info.eos or 0
    bos = info.prefix[0] if info.prefix else eos
    has_bos = bool(info.prefix)
    if chat and has_bos:  # A chat was trained on only what its template writes.
        has_bos = chat.text([{"role": "user", "content": "Hello"}]).startswith(tokens[bos])
    writer.add_bos_token_id(bos)
    writer.add_eos_token_id(eos)
    writer.add_add_bos_token(has_bos)
    writer.add_add_eos_token(False)
    if "unk" in info.roles:
        writer.add_unk_token_id(info.roles["unk"])
    if chat:
        _add_chat_templates(writer, tokenizer, {"bos_token": tokens[bos], "eos_token": tokens[eos]})
        writer.add_eot_token_id(chat_stop_ids(chat, tokenizer)[0])
    return tokens[bos] if has_bos else ""


def _add_chat_templates(writer: Any, tokenizer: Tokenizer, given: dict[str, str]) -> None:
    """llama.cpp gives a template only two tokens by name, so the template sets any that differ."""
    ours = dict.fromkeys(given, "") | token_names(tokenizer.config)
    templates = []
    for title, source in templates_in(tokenizer.config).items():
        settings = (
            f"{{% set {name} = {json.dumps(token or '', ensure_ascii=False)} %}}\n"
            for name, token in ours.items()
            if name in source and token != given.get(name)
        )
        templates.append({"name": title, "template": "".join(settings) + source})
    writer.add_chat_template(templates)


def _add_sampling(writer: Any, generation: Any, learns_answers: bool) -> dict[str, float]:
    """Say how the model writes, and return the same values under Ollama's names.

    What its generation_config.json leaves open is as `sample` has it.
    """
    temperature = 0 if learns_answers else USUAL_TEMPERATURE
    values = {"temperature": temperature, "top_k": WritingSettings().top_k, "top_p": 1}
    values |= {name: own for name in values if (own := getattr(generation, name)) is not None}
    if generation.do_sample is False:
        values["temperature"] = 0
    values["repeat_penalty"] = generation.repetition_penalty or 1
    writer.add_sampling_temp(values["temperature"])
    writer.add_sampling_top_k(values["top_k"])
    writer.add_sampling_top_p(values["top_p"])
    writer.add_sampling_penalty_repeat(values["repeat_penalty"])
    return values


def _add_tensor(writer: Any, name: str, array: Any, kind: GgufType, gguf: Any) -> None:
    """Keep wider what llama.cpp's converter does: vectors, positions, and rows of odd lengths."""
    types = gguf.GGMLQuantizationType
    own = types[kind.upper()]
    if array.ndim == 1 or name == "position_embd.weight":
        own = types.F32
    elif array.shape[-1] % gguf.GGML_QUANT_SIZES[own][0]:
        own = types.F16
    writer.add_tensor(name, gguf.quantize(array, own).view(_Array), raw_dtype=own)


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
