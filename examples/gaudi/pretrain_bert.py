"""Pretrain BERT from a configuration on a corpus's rows, with optimum-habana's GaudiTrainer.

docs/scaling.md has the commands. Besides the three options below it takes those of
GaudiTrainingArguments. The same command again goes on from the last checkpoint.
"""

import math
import os
import sys
from dataclasses import dataclass, field

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import corpusmill


@dataclass
class Inputs:
    corpus: str = field(metadata={"help": "A folder made by `corpusmill prepare`."})
    config: str = field(metadata={"help": "A BERT's config.json, folder or Hub name."})
    seq_len: int = field(default=512, metadata={"help": "Tokens in a row."})


def collator(rows):
    def collate(some):
        batch = rows.collate(some)
        # BERT in transformers 4 takes no additive mask, but one of (row, query, key), true to see.
        return batch | {"attention_mask": batch["attention_mask"][:, 0] == 0}

    return collate


def fresh_bert(inputs, tokenizer):
    config = transformers.BertConfig.from_pretrained(inputs.config)
    config.vocab_size, config.pad_token_id = len(tokenizer), tokenizer.pad_token_id
    config.max_position_embeddings = max(config.max_position_embeddings, inputs.seq_len)
    return transformers.BertForMaskedLM(config)


def pretrain(inputs, arguments, trainer_class):
    corpus = corpusmill.open(inputs.corpus)
    rows, held_out = (
        corpus.rows(inputs.seq_len, "mlm", seed=arguments.seed, split=split)
        for split in ("train", "validation")
    )
    step = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    if arguments.max_steps <= 0:
        arguments.max_steps = math.ceil(arguments.num_train_epochs * len(rows) / step)
    arguments.dataloader_drop_last = True  # a batch of another shape would be compiled anew

    class InOrder(trainer_class):
        """The rows come shuffled, with new masks in each epoch, and laid out for long reads."""

        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    transformers.set_seed(arguments.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(corpus.tokenizer_path)
    trainer = InOrder(
        model=fresh_bert(inputs, tokenizer),
        args=arguments,
        data_collator=collator(rows),
        train_dataset=rows.shuffled(arguments.max_steps * step),
        eval_dataset=held_out,
        processing_class=tokenizer,
    )
    out = arguments.output_dir
    trainer.train(get_last_checkpoint(out) if os.path.isdir(out) else None)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    from optimum.habana import GaudiTrainer, GaudiTrainingArguments

    parser = transformers.HfArgumentParser((Inputs, GaudiTrainingArguments))
    try:
        pretrain(*parser.parse_args_into_dataclasses(), GaudiTrainer)
    except corpusmill.CorpusmillError as error:
        sys.exit(f"Error: {error}")
