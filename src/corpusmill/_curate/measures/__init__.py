"""What is measured of each document. Each is a `Measure`, which works on the ids' `words`.

minhash     --near-duplicates
language    --language
signals     --rules
likeness    --like
overlap     --exclude

`examples` gives them the parts of a chat or another example, such as its answers.
"""
