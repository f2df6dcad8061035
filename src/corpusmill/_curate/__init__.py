"""`curate`: measure each document once, and then select by the measurements.

    atoms, passages        the words of stored ids, found and hashed without decoding them
    attributes             the pass that measures each chunk, and where its results are kept
    minhash, clusters      --near-duplicates
    language               --language
    terms, signals, rules  --rules
    likeness               --like
    phrases, overlap       --exclude
    conditions             --where
    verdicts               which documents those keep
    dropped                why each of the others is dropped
    preview                what other thresholds would keep, for the viewer
    survey, report         what the user is told

Start with `command`, and then `verdicts`.
"""
