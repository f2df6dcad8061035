from corpusmill._base.text_tables import aligned


def test_columns_fit_their_cells_and_a_plain_line_widens_none():
    rows = [("Size", "Tokens", "Passes"), "A long line of its own", ("tiny", "5", "1", "chosen")]
    assert aligned([*rows, ("larger", "")], "<>") == [
        "Size    Tokens  Passes",
        "A long line of its own",
        "tiny         5       1  chosen",
        "larger",
    ]
    assert aligned([("1", "a"), ("10", "bc")], "><", gap=1) == [" 1 a", "10 bc"]
