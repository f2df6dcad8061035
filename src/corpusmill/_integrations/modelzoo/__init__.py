"""`corpusmill cerebras`: running a configuration of Cerebras ModelZoo's data preprocessing.

ModelZoo goes from records to HDF5 files in one pass. Here the configuration is translated onto the
usual stages, so that a new row length or split tokenizes nothing again. `command` runs them in this
order, and `settings` has its flags.

1. Read the configuration.
       config           The YAML file's keys and defaults, and the combinations that are refused.
       tokenizer        The tokenizer that it names, with the EOS and pad ids.
       inputs           The files or the data set of each subset.
       splits           The share of the documents, and the row length, of each output folder.

2. Turn records into a corpus, by handing `prepare` a shape.
       shape_settings   The keys that decide a document, and so are part of a chunk's key.
       shaper           One record's way to a document, through the next three modules.
       hooks            The built-in read hooks, which turn a record into turns of regions.
       regions          Checking and cleaning the regions, and joining them into spans.
       generators       A user's token generator, which replaces `regions` under `mode: custom`.

3. Lay the corpus out in rows, and write those as samples with `_export.hdf5`.
       modes            The layout and the sample format of each mode and training objective.
       packing          ModelZoo's own ways to pack and to truncate.
       samples          The sample formats that only ModelZoo has, and every format's stored key.

docs/other-trainers.md has the main ways in which the result differs from ModelZoo's on purpose.
These are the smaller ones:

- Text and weights. A null text is counted as empty, and a hook's exception stops the job.
  `split_text_to_tokenize` trains on all text and takes no tags, as there. What `short_seq_prob`
  cuts is counted in `post-process`. An example with nothing to train on is dropped and counted.
- Special tokens. A tokenizer that appends EOS gives a completion one, not two.
  `remove_bos_in_chunks` removes no real token, and `pad_id` replaces no EOS whose id is 0.
  Truncation works with a system turn or a BOS, and the text loses a token for the closing one.
- VSL packs within 4,096 documents, not a read chunk, so that rows do not depend on how input is
  read. In pretraining, region weights are shifted like the labels, and not one position late.
- DPO's mask has no extra 1 over padding. A kept prompt that is longer than the row is cut, to leave
  the answer up to half of it. `dpo_read_hook` ignores extra fields.
- Images. A missing one is counted. Each has its own positions, and a row closes at `max_num_img`.
- `input_ids_dtype: int16` wraps no ids. `processes: 0`, a hook named with a dot, an empty split,
  .txt under another key than `text` and a relative .fasta path all work.
- No hook.py, logs, checkpoint files or `prefix` file are written. A file holds about
  `write_chunk_size`, or three times `read_chunk_size` if that is more.

ModelZoo's harmless habits are kept: windows do not overlap, an EOS is trained to predict the next
packed document, and a token on the border of two regions goes to the earlier. `fold_long_doc`,
`write_in_batch` and `response_delimiter` change no output, here or there.
"""
