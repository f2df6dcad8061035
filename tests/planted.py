"""Near-copies at a known Jaccard similarity, for the tests and the benchmark of `curate`."""

import re


def units_of(text):
    """Split into words, and Chinese into characters, without any code of the product."""
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+", text)


def jaccard(a, b):
    first, second = (
        {tuple(map(str.lower, units[at : at + 5])) for at in range(len(units) - 4)}
        for units in (a, b)
    )
    return len(first & second) / len(first | second)


def near_copy(units, similarity, rng):
    """Replace units at random for as long as the similarity does not fall below the one given."""
    copy = list(units)
    while True:
        changed = list(copy)
        changed[rng.randrange(len(copy))] = rng.choice(units)
        if jaccard(units, changed) < similarity:
            return copy
        copy = changed


def planted_pairs(texts, similarity, rng, joiner=" ", length=300):
    """Return the starts of those texts that are long enough, each followed by a near-copy."""
    originals = [units[:length] for units in map(units_of, texts) if len(units) >= length]
    pairs = ((units, near_copy(units, similarity, rng)) for units in originals)
    return [joiner.join(units) for pair in pairs for units in pair]
