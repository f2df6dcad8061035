"""`finetune`: teaching a pretrained model one of the tasks of `_tasks`, or search.

`command` is one call from its options to its result, on the driver of `_train`. It runs the job of
`labelling`, for which `spec` decides what is trained, or that of `embedding`. `defaults` makes the
recipes.
"""
