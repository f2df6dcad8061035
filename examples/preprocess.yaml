# For `corpusmill cerebras`: the JSON Lines files in text/ become HDF5 rows for GPT-2.
setup:
  data: {type: local, source: text}
  mode: pretraining
  output_dir: hdf5
processing:
  huggingface_tokenizer: openai-community/gpt2
  max_seq_length: 128
  read_hook: cerebras.modelzoo.data_preparation.data_preprocessing.hooks:text_read_hook
  read_hook_kwargs: {text_key: text}
