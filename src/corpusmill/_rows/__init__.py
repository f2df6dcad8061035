"""A corpus as fixed-length training rows, which are computed on demand from the stored ids.

The modules follow one another in this order:

    settings, layout      what the user asked for, and all that decides where each token goes
    subset, filters       which documents are used
    units, truncation     each document is framed and, if it must fit one row, truncated
    packing, planning     which pieces of which documents share a row
    plan, account         that result is stored, with a count of where every token went
    source, plain, fim    a row's tokens are read and put in place
    dataset, masking      the row gets its labels
    order, mixture        which row comes at each position of a run
    collating             rows become a batch of tensors

The docstring of `planning` follows three short documents all the way.
"""
