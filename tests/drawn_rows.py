"""Reading a row back from the viewer's page."""

import numpy as np

CELLS = """cells => cells.map(cell => ({
    input: cell.children[0].textContent, id: +cell.children[1].textContent,
    label: cell.children[2].textContent, label_id: +cell.children[3].textContent,
    ...Object.fromEntries(["loss", "off", "masked", "seen", "opens", "image"].map(
        name => [name, cell.classList.contains(name)]))}))"""


def cells(page, row=0, side=0):
    """Return what the page shows of a row, as columns."""
    page.wait_for_selector(f".sequences[data-row='{row}']")
    while block := page.query_selector(f".sequence[data-side='{side}'] .block:empty"):
        block.scroll_into_view_if_needed()
        page.wait_for_function("block => block.firstChild", arg=block)
    found = page.locator(f".sequence[data-side='{side}'] .cell").evaluate_all(CELLS)
    return {name: [cell[name] for cell in found] for name in found[0]}


def assert_shows(found, row, side=""):
    assert found["id"] == row[f"{side}input_ids"].tolist()
    assert found["label_id"] == row[f"{side}labels"].tolist()
    assert found["loss"] == (row[f"{side}labels"] != -100).tolist()
    assert found["off"] == (row[f"{side}attention_mask"] == 0).tolist()


def seen_from(page, at, row=0):
    page.click(f".cell[data-at='{at}']")
    return np.flatnonzero(cells(page, row)["seen"]).tolist()
