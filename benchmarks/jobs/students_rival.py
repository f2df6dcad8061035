"""The usual Hugging Face path from text to a model, as `run_mlm.py` and `run_clm.py` take it.

    python -m benchmarks.jobs.students_rival TEXT bert|gpt2 OUT SECONDS PRECISION

The seconds count from the start of the process. The model has the shape and the vocabulary size of
our `tiny`, and no dropout. The rate follows the clock, so that it has decayed when time is up.
"""

import json
import sys
import time
from itertools import chain

import datasets
import psutil
import tokenizers
import torch
import transformers

from benchmarks.training.trainer_pretraining import BATCH_SIZE, Timer

SEQ_LEN, VOCAB_SIZE = 128, 8192
RATES = {"bert": 1.5e-3, "gpt2": 2e-3}  # `hours.py` found the best rates for this size near these.
END = "<|endoftext|>"


def train_tokenizer(texts, family):
    if family == "bert":
        trained = tokenizers.BertWordPieceTokenizer(lowercase=False, strip_accents=False)
        trained.train_from_iterator(texts, VOCAB_SIZE, show_progress=False)
        return transformers.BertTokenizer(
            trained.get_vocab(), do_lower_case=False, strip_accents=False, model_max_length=SEQ_LEN
        )
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, VOCAB_SIZE, show_progress=False, special_tokens=[END])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=END, eos_token=END, pad_token=END
    )


def build_model(family, tokenizer):
    transformers.set_seed(0)
    shared = {"vocab_size": len(tokenizer), "max_position_embeddings": SEQ_LEN}
    shared |= {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}
    if family == "bert":
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(intermediate_size=512, **shared, **dropout)
        return transformers.BertForMaskedLM(config)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shared, **ends, **dropout))


def main(text, family, out, seconds, precision):
    dataset = datasets.Dataset.from_json(text)
    tokenizer = train_tokenizer(dataset["text"], family)

    def to_rows(batch):
        texts = [text + END for text in batch["text"]] if family == "gpt2" else batch["text"]
        ids = list(chain(*tokenizer(texts, verbose=False)["input_ids"]))
        starts = range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)
        return {"input_ids": [ids[start : start + SEQ_LEN] for start in starts]}

    rows = dataset.map(to_rows, batched=True, remove_columns=dataset.column_names)
    if family == "bert":
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    else:
        rows = rows.map(lambda batch: {"labels": batch["input_ids"]}, batched=True)
        collator = transformers.default_data_collator
    model = build_model(family, tokenizer)
    timer = Timer(max(1, float(seconds) - (time.time() - psutil.Process().create_time()) - 2))
    optimizer = torch.optim.AdamW(model.parameters(), RATES[family], weight_decay=0.01, fused=True)
    arguments = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=BATCH_SIZE,
        max_steps=10**6,
        use_cpu=True,
        bf16=precision == "bf16",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        data_collator=collator,
        train_dataset=rows,
        processing_class=tokenizer,
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, timer.rate)),
        callbacks=[timer],
    )
    tokens = trainer.train().global_step * BATCH_SIZE * SEQ_LEN
    trainer.save_model()
    print(json.dumps({"tokens": tokens, "parameters": model.num_parameters()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
