"""`finetune`: making a classifier or a tagger of a pretrained model.

    tables, conll -> examples -> cleaning -> rows -> the loop of `_train` -> scores

`spec` has the defaults, and `command` is one call from its options to its result.
"""
