"""The usual Hugging Face path from text to a BERT, as `run_mlm.py` takes it.

    python -m benchmarks.jobs.students_rival TEXT OUT SECONDS PRECISION LR [SOURCE]

The seconds count from the start of the process, and the learning rate has decayed when they are up.
Without a SOURCE to go on from, the model has the shape and the vocabulary size of our `tiny`.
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
DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def from_scratch(texts):
    trained = tokenizers.BertWordPieceTokenizer(lowercase=False, strip_accents=False)
    trained.train_from_iterator(texts, VOCAB_SIZE, show_progress=False)
    tokenizer = transformers.BertTokenizer(
        trained.get_vocab(), do_lower_case=False, strip_accents=False, model_max_length=SEQ_LEN
    )
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": SEQ_LEN}
    sizes |= {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}
    config = transformers.BertConfig(intermediate_size=512, **sizes, **DROPOUT)
    return tokenizer, transformers.BertForMaskedLM(config)


def published(source):
    model = transformers.AutoModelForMaskedLM.from_pretrained(source, **DROPOUT)
    return transformers.AutoTokenizer.from_pretrained(source), model


def main(text, out, seconds, precision, lr, source=None):
    transformers.set_seed(0)
    dataset = datasets.Dataset.from_json(text)
    tokenizer, model = published(source) if source else from_scratch(dataset["text"])

    def to_rows(batch):
        ids = list(chain(*tokenizer(batch["text"], verbose=False)["input_ids"]))
        starts = range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)
        return {"input_ids": [ids[start : start + SEQ_LEN] for start in starts]}

    rows = dataset.map(to_rows, batched=True, remove_columns=dataset.column_names)
    timer = Timer(max(1, float(seconds) - (time.time() - psutil.Process().create_time()) - 2))
    optimizer = torch.optim.AdamW(model.parameters(), float(lr), weight_decay=0.01, fused=True)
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
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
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
