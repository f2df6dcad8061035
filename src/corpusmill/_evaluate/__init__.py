"""`eval`: scoring language models on text and on minimal pairs.

    texts, pairs -> scorers (causal, masked) -> estimates -> report

`command` takes the models one at a time, so that only one is ever in memory.
"""
