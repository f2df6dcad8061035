// The page of one row. It shows its sequences, and all that is known of the token under the pointer.
// A "token" here is { view, at }: a SequenceView, and an index in its sequence.

import { card, count, el, keepingFocus, oneLine, replaceState, state, stepLinks, table } from "./base.js";
import { SequenceView, indexOfRange } from "./sequence.js";
import { ask, request } from "./server.js";

let showsSpaces = true;

function legend(redraw) {
  const key = (kind, sample, meaning) => el("li", {}, el(`span.word.${kind}`, {}, sample), meaning);
  const spaces = el("input", { type: "checkbox", id: "spaces", checked: showsSpaces, onchange: () => keepingFocus(() => redraw((showsSpaces = spaces.checked))) });
  const keys = [["← →", "rows"], ["Home End R", "first, last, any"], ["Shift ← →", "tokens"], ["Shift PgUp PgDn", "100 tokens"],
    ["Shift ↑ ↓", "sides of a pair"], ["T", "any token"], ["Esc", "let go"]];
  return card("Key",
    el("ul.legend", {}, key("loss", "text", "trained on"), key("plain", "text", "only read"),
      key("off", "text", "not attended to"), key("loss.masked", "text", "masked or replaced")),
    el("label", {}, spaces, "Mark spaces with ·"),
    el("dl.keys", {}, keys.flatMap(([press, does]) => [el("dt", {}, press.split(" ").map((name) => el("kbd", {}, name))), el("dd", {}, does)])));
}

/** Returns the table that describes one token. */
function tokenTable(view, at) {
  const { sequence } = view;
  const [start, stop] = view.attentionRange(at);
  const attended = sequence.attention.slice(start, stop).filter(Boolean).length;
  const quoted = (text) => el("bdi.quoted", {}, text === "" ? "part of a character" : oneLine(text).replaceAll(" ", "·"));
  const textAndId = (text, id) => el("span", {}, text !== null && quoted(text), el("span.muted", {}, ` ${id}`));
  const loss = !sequence.loss[at] ? "off" : sequence.loss[at] === 1 ? "on" : `weight ${sequence.loss[at]}`;
  const predictedAt = sequence.loss[at] && sequence.is_causal && !sequence.is_shifted ? `, predicted at index ${count(at - 1)}` : "";
  const sources = [...sequence.sources, ...sequence.pieces];
  return table([
    ["Input", textAndId(sequence.texts[at], sequence.ids[at])],
    ["Label", textAndId(view.labelText(at), sequence.labels[at])],
    ["Loss", loss + predictedAt],
    ["Index", `${count(at)}, at position ${count(sequence.positions[at])}`],
    ["Attends to", attended ? `${count(attended)}, in ${count(start)} to ${count(stop - 1)}` : "nothing: it is padding"],
    ["Field", sequence.fields[indexOfRange(sequence.fields, at)]?.name],
    ["Image", sequence.images[indexOfRange(sequence.images, at)]?.name],
    ["Source", sources[indexOfRange(sources, at)]?.name],
  ].filter(([, value]) => value));
}

/** The card beside the row, which describes the token that is hovered or selected. */
class Inspector {
  constructor(params, signal) {
    Object.assign(this, { params, signal, pictures: [], body: el("div", { id: "inspector" }) });
    this.index = el("input", { type: "number", min: 0, id: "token", placeholder: "index", ariaLabel: "Index of the token" });
    this.root = card(["Token", this.index], this.body);
    this.show(null);
  }

  show(token) {
    if (!token) {
      this.body.replaceChildren(el("p.muted", {}, "Point at a token to see its ids and source. Click it to see what it can attend to."));
      return;
    }
    const image = indexOfRange(token.view.sequence.images, token.at);
    this.body.replaceChildren(image < 0 ? "" : (this.pictures[image] ??= this.picture(image)), tokenTable(token.view, token.at));
  }

  picture(image) {
    const frame = el("figure");
    request("image", { ...this.params, image }, this.signal)
      .then(async (response) => {
        const src = URL.createObjectURL(await response.blob());
        this.signal.addEventListener("abort", () => URL.revokeObjectURL(src));
        frame.append(el("img", { src, alt: "The image at these positions" }));
      })
      .catch((error) => frame.append(el("p.warning", {}, error.message)));
    return frame;
  }
}

/** Lets the pointer and the keys hover and select tokens, and selects the one that the address names. */
function handleInput(area, views, inspector, signal) {
  let selected = null;
  const tokenOf = (event) => {
    const element = event.target.closest?.("[data-at]");
    return element && { view: views[element.closest(".sequence").dataset.side], at: Number(element.dataset.at), pane: element.closest(".pane") };
  };
  const hover = (token) => {
    for (const view of views) view.mark("hovered", view === token?.view ? token.at : null);
    token?.view.reveal(token.at, token.pane);
    inspector.show(token ?? selected);
  };
  const select = (token, until = null, first = token?.at) => {
    selected = token;
    inspector.index.value = token?.at ?? "";
    for (const view of views) view.select(view === token?.view ? first : null, until);
    token?.view.reveal(token.at, token.pane);
    // In a narrow window, the sides of a pair lie one below the other.
    if (!token?.pane) token?.view.root.scrollIntoView({ block: "nearest" });
    inspector.show(token);
    replaceState({ token: first, until, side: token?.view.side || null });
  };
  const within = (view, at) => ({ view, at: Math.max(0, Math.min(view.sequence.ids.length - 1, at)) });
  inspector.index.onchange = () => select(inspector.index.value ? within(selected?.view ?? views[0], Math.round(inspector.index.value)) : null);
  // A pointer that merely rests where a link was must not scroll the found token out of view.
  const onPointer = (event) => hover(tokenOf(event));
  area.onmousemove = (event) => {
    Object.assign(area, { onmousemove: null, onmouseover: onPointer });
    onPointer(event);
  };
  area.onmouseleave = () => hover(null);
  area.onclick = (event) => {
    const token = tokenOf(event);
    if (getSelection().isCollapsed) select(token?.view === selected?.view && token?.at === selected?.at ? null : token);
  };
  area.onkey = (event) => {
    const step = event.shiftKey && { ArrowLeft: -1, ArrowRight: 1, PageUp: -100, PageDown: 100, Home: -Infinity, End: Infinity }[event.key];
    const turn = event.shiftKey && { ArrowUp: views.length - 1, ArrowDown: 1 }[event.key];
    const { view, at } = selected ?? { view: views[0], at: step === 1 ? -1 : 0 };
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "Escape") select(null);
    else if (event.key === "t") inspector.index.select();
    else if (step) select(within(view, at + step));
    else if (turn) select(within(views[(view.side + turn) % views.length], at));
    else return;
    event.preventDefault();
  };
  addEventListener("keydown", (event) => area.isConnected && !event.target.matches("input, select") && area.onkey(event), { signal });
  const [view, first, until] = [views[Number(state().side ?? 0)], Number(state().token), Number(state().until)];
  if (view && Number.isInteger(2 * first) && first >= 0 && first < view.sequence.ids.length) {
    const token = { view, at: Math.floor(first) };
    if (until >= first) select(token, Math.min(until, view.sequence.ids.length - 0.5), first);
    else select(token);
  }
}

export async function rowsPage(main, signal, { toolbar }) {
  const params = { row: state().row, step: state().step };
  const response = await ask("row", params, signal);
  if (params.row === "last") replaceState({ row: response.row });
  toolbar.setRows(response.rows, response.row);
  const steps = response.batches && card("In this run", stepLinks(response.batches, response.steps_done, 100));
  const draw = () => {
    const views = response.sequences.map((sequence, side) => new SequenceView(sequence, side, showsSpaces));
    const area = el("div.sequences", {}, views.map((view) => view.root));
    const inspector = new Inspector(params, signal);
    area.dataset.row = response.row;
    main.replaceChildren(el("div.row", {}, area, el("aside", {}, inspector.root, steps, legend(draw))));
    handleInput(area, views, inspector, signal);
  };
  draw();
}
