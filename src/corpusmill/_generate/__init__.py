"""Using a trained model: `sample` and `chat`.

Start with `command`. `prompts` gives a model its input in the form that it was trained on, and
`writing` has it write.
"""
