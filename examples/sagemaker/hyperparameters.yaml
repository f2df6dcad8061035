# GPT-2 learns to write a patent's claims from its title and text, split over the job's GPUs.
# The names are the options of `corpusmill pretrain`.
template: "{title}<|sep|>{text}<|sep|>{claims}"
add-token: "<|sep|>"
train-on: claims
init: openai-community/gpt2
parallel: tensor
seq-len: 128
batch-size: 4
steps: 20
lr: 0.0002
warmup-steps: 2
checkpoint-every: 5m
