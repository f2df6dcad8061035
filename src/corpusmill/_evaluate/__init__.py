"""`eval`: scoring language models on text and on minimal pairs.

    texts, pairs -> scorers (causal, masked) -> estimates -> report

`reading` and `validation` decide what a text is. `trained_on` knows what a run has seen of it.
`command` takes the models one at a time, so that only one is ever in memory.
"""
