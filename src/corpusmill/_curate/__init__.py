"""`curate`: measure each document once, and then select by the measurements.

    choices                      the call's settings, and what they need measured
    attributes, measures         the pass that measures each chunk, and where its results are kept
    samples                      the texts of --like and --exclude, and samples of the corpus
    sizes                        the limits and the memory of those texts, known in advance
    rules, conditions            what --rules and --where make of the attributes
    clusters, copies             which documents may be near-duplicates, and which are dropped
    filters                      the choices that judge each document by itself
    judge                        which documents all the choices keep
    dropped                      why each of the others is dropped
    survey, report               what the user is told
    preview                      what the viewer holds, so that `judge` can follow a slider

Start with `command`, and then `judge`.
"""
