"""`finetune`: making a classifier or a tagger of a pretrained model.

    tables, conll -> files -> rows -> the driver of `_train` -> report

`tasks` has all that differs between the tasks, `defaults` makes the recipe, and `command` is one
call from its options to its result.
"""
