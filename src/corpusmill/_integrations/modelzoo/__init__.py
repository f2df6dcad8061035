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

docs/cerebras.md says where the result differs from ModelZoo's on purpose.
"""
