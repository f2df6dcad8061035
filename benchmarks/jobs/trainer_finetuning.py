"""The peer of `finetune`: a plain `Trainer` script, as the guides of `transformers` have it.

    trainer_finetuning.py MODEL TRAIN TEST TASK EPOCHS BATCH_SIZE LR PRECISION

It does the same job: it holds out a tenth, pads each batch to its longest text, measures and saves
after each epoch, keeps the best one, and scores the test file. It prints {"accuracy": ...}.
"""

import csv
import json
import sys

import datasets
import fsspec
import torch
import transformers


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file)
    return [(text, [label]) for text, label in rows]


def read_conllu(path):
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8") as file:
        blocks = file.read().strip().split("\n\n")
    sentences = []
    for block in blocks:
        rows = [line.split("\t") for line in block.splitlines()]
        rows = [row for row in rows if row[0].isdecimal()]
        sentences.append(([row[1] for row in rows], [row[3] for row in rows]))
    return sentences


def encoded(examples, tokenizer, ids, is_tagging):
    rows = []
    for text, labels in examples:
        row = tokenizer(text, is_split_into_words=is_tagging, truncation=True)
        targets = [ids[label] for label in labels]
        if is_tagging:  # A word's tag is on its first token.
            words = row.word_ids()
            row["labels"] = [
                -100 if word in (None, before) else targets[word]
                for before, word in zip([None, *words], words, strict=False)
            ]
        else:
            row["labels"] = targets[0]
        rows.append(dict(row))
    return datasets.Dataset.from_list(rows)


def accuracy(prediction):
    is_right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": is_right[prediction.label_ids != -100].mean()}


def main(name, train, test, task, epochs, batch_size, lr, precision):
    is_tagging = task == "tag"
    train, test = map(read_conllu if is_tagging else read_csv, (train, test))
    labels = sorted({label for _, labels in train + test for label in labels})
    ids = {label: id for id, label in enumerate(labels)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, test = (encoded(examples, tokenizer, ids, is_tagging) for examples in (train, test))
    split = train.train_test_split(0.1, seed=0)
    auto, collator = transformers.AutoModelForSequenceClassification, None
    if is_tagging:
        auto = transformers.AutoModelForTokenClassification
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
    transformers.set_seed(0)
    trainer = transformers.Trainer(
        auto.from_pretrained(name, id2label=dict(enumerate(labels)), label2id=ids),
        transformers.TrainingArguments(
            "peer",
            bf16=precision == "bf16",
            fp16=precision == "fp16",
            use_cpu=not torch.cuda.is_available(),
            num_train_epochs=int(epochs),
            per_device_train_batch_size=int(batch_size),
            per_device_eval_batch_size=int(batch_size),
            learning_rate=float(lr),
            warmup_steps=0.1,
            weight_decay=0.01,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="accuracy",
            report_to="none",
            disable_tqdm=True,
        ),
        data_collator=collator,
        train_dataset=split["train"],
        eval_dataset=split["test"],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.save_model()
    print(json.dumps({"accuracy": trainer.evaluate(test)["eval_accuracy"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
