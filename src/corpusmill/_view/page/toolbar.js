// The controls for paging and for the layout. They are never drawn again, so one in use keeps the focus.

import { count, el, go, link, state } from "./base.js";

const NO_TOKEN = { token: null, until: null, side: null };
const labelled = (title, control) => el("label", {}, title, control);

export class Toolbar {
  constructor(root, about) {
    this.root = root;
    this.files = about.files;
    this.defaultLayout = about.layout;
    this.rows = 0;
    this.typing = false;
    this.row = el("input", { type: "number", min: 0, id: "row", onchange: () => this.goTo(this.row.value),
      oninput: () => (this.typing = true), onblur: () => (this.typing = false) });
    this.total = el("span.muted");
    this.back = el("a");
    const button = (sign, title, step) => el("button", { title, ariaLabel: title, onclick: () => this.move(step) }, sign);
    this.pager = el("div.group", {}, this.back, button("←", "Previous row", -1), button("→", "Next row", 1),
      labelled("Row", this.row), this.total);
    const choices = (...names) => names.filter((name) => !about.unfit?.includes(name)).map((name) => [name, name]);
    this.controls = {
      ...(this.files && { file: this.select("file", this.files.entries()) }),
      ...(about.layout && {
        seq_len: el("input", { type: "number", min: 1, onchange: (event) => this.change("seq_len", event.target.value) }),
        packing: this.select("packing", choices("concat", "best-fit", "none")),
        objective: this.select("objective", choices("causal", "mlm", "fim")),
      }),
    };
    const titles = { file: about.layout ? "Corpus" : "File", seq_len: "Length", packing: "Packing", objective: "Objective" };
    this.layout = el("div.group", {}, Object.entries(this.controls).map(([name, control]) =>
      labelled(titles[name], Object.assign(control, { id: name }))));
    this.options = this.layout.appendChild(el("code.muted", { title: "The other options of these rows" }));
    root.replaceChildren(this.pager, this.layout);
  }

  select(name, choices) {
    const options = [...choices].map(([value, title]) => el("option", { value }, title));
    return el("select", { onchange: (event) => this.change(name, event.target.value) }, options);
  }

  change(name, value) {
    go({ ...NO_TOKEN, row: null, [name]: value });
  }

  show(page) {
    const now = state();
    this.root.hidden = !["rows", "summary"].includes(page);
    this.pager.hidden = page !== "rows";
    this.layout.hidden = Boolean(now.step);
    this.back.hidden = !now.step;
    this.back.textContent = `‹ Batch of step ${now.step}`;
    this.back.href = link({ ...NO_TOKEN, page: "run", row: null });
    this.options.textContent = now.options?.startsWith("{") ? now.options : "";
    const values = { file: 0, ...this.defaultLayout, ...now };
    for (const [name, control] of Object.entries(this.controls)) control.value = values[name];
  }

  /** Shows the row's number and how many there are. `rows` is 0 if the row could not be read. */
  setRows(rows, row = state().row ?? 0) {
    this.rows = rows;
    this.row.max = rows ? rows - 1 : "";
    // A row that arrives late must not wipe the number being typed.
    if (!this.typing) this.row.value = row;
    this.total.textContent = rows ? `of ${count(rows)}` : "";
  }

  goTo(row) {
    this.typing = false;
    go({ ...NO_TOKEN, row });
  }

  /** Goes to the next or the previous row. In a folder of HDF5 files, that may be in another file. */
  move(step) {
    const row = Number(state().row ?? 0) + step;
    const file = Number(state().file ?? 0) + step;
    if (row >= 0 && row < this.rows) this.goTo(row);
    else if (this.files?.[file] && !this.defaultLayout) go({ ...NO_TOKEN, file, row: step > 0 ? null : "last" });
    else if (!this.rows) this.goTo(0);
  }

  /** Acts on a key, and tells whether it was one of the toolbar's. */
  press(key) {
    if (this.root.hidden || this.pager.hidden) return false;
    const steps = { arrowleft: -1, k: -1, arrowright: 1, j: 1 };
    const rows = { home: 0, end: "last", r: Math.floor(Math.random() * this.rows) };
    if (key in steps) this.move(steps[key]);
    else if (key in rows) this.goTo(rows[key]);
    return key in steps || key in rows;
  }
}
