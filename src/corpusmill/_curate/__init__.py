"""`curate`: measure each document once, and then select by the measurements.

    atoms, passages        the words of stored ids, found and hashed without decoding them
    attributes             the pass that measures each chunk, and where its results are kept
    minhash, clusters      --near-duplicates
    language               --language
    terms, signals, rules  --rules
    likeness               --like
    phrases, overlap       --exclude
    conditions             --where
    verdicts               the call's choices, and what they need measured
    filters                the choices that judge each document by itself
    judge                  which documents all the choices keep
    dropped                why each of the others is dropped
    preview                what the viewer holds, so that `judge` can follow a slider
    survey, report         what the user is told

Start with `command`, and then `judge`.
"""
