"""Finding texts by their vectors: the pairs that an embedder learns from, its scores, and `search`.

    pairs, pieces -> (finetune) -> scoring        records -> vectors -> command

Both rank by `hybrid`, which adds `bm25` to the cosine. The embedder itself is in
`_tasks/embedder.py`, and its loss in `_train/contrastive.py`.
"""
