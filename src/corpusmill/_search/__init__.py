"""Finding texts by their vectors: the pairs that an embedder learns from, its scores, and `search`.

    pairs, pieces -> (finetune) -> scoring, bm25        records -> vectors -> command

The embedder itself is in `_tasks/embedder.py`, and its loss in `_train/contrastive.py`.
"""
