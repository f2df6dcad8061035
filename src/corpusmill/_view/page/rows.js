// The page of one row: its sequences, and all that is known of the token under the pointer.

import { ask, card, count, el, fetched, note, oneLine, state, table } from "./base.js";
import { SequenceView, within } from "./sequence.js";

let showsSpaces = true;

function legend(redraw) {
  const key = (kind, sample, meaning) => el("li", {}, el(`span.word.${kind}`, {}, sample), meaning);
  const spaces = el("input", { type: "checkbox", checked: showsSpaces, onchange: () => redraw((showsSpaces = spaces.checked)) });
  const keys = [["← →", "rows"], ["Home End R", "first, last, any"], ["Shift ← →", "tokens"], ["Esc", "let go"]];
  return card("Key",
    el("ul.legend", {}, key("loss", "text", "trained on"), key("plain", "text", "only read"),
      key("off", "text", "not attended to"), key("loss.masked", "text", "masked or replaced")),
    el("label", {}, spaces, "Mark spaces with ·"),
    el("dl.keys", {}, keys.flatMap(([press, does]) => [el("dt", {}, press.split(" ").map((name) => el("kbd", {}, name))), el("dd", {}, does)])));
}

function facts(view, at) {
  const { s } = view;
  const [start, stop] = view.reachOf(at);
  const seen = s.attention.slice(start, stop).filter(Boolean).length;
  const quoted = (text) => el("bdi.quoted", {}, text === "" ? "part of a character" : oneLine(text).replaceAll(" ", "·"));
  const token = (text, id) => el("span", {}, text !== null && quoted(text), el("span.muted", {}, ` ${id}`));
  const loss = !s.loss[at] ? "off" : s.loss[at] === 1 ? "on" : `weight ${s.loss[at]}`;
  const from = s.loss[at] && s.is_causal && !s.is_shifted ? `, predicted at index ${count(at - 1)}` : "";
  return table([
    ["Input", token(s.texts[at], s.ids[at])],
    ["Label", token(view.labelText(at), s.labels[at])],
    ["Loss", loss + from],
    ["Index", `${count(at)}, at position ${count(s.positions[at])}`],
    ["Attends to", seen ? `${count(seen)}, in ${count(start)} to ${count(stop - 1)}` : "nothing: it is padding"],
    ["Field", s.fields[within(s.fields, at)]?.name],
    ["Image", s.images[within(s.images, at)]?.name],
    ["Source", s.pieces[within(s.pieces, at)]?.name],
  ].filter(([, value]) => value));
}

class Inspector {
  constructor(asked, signal) {
    Object.assign(this, { asked, signal, pictures: [], body: el("div", { id: "inspector" }) });
    this.root = card("Token", this.body);
    this.show(null);
  }

  show(place) {
    if (!place) {
      this.body.replaceChildren(el("p.muted", {}, "Point at a token to see its ids and source. Click it to see what it can attend to."));
      return;
    }
    const image = within(place.view.s.images, place.at);
    this.body.replaceChildren(image < 0 ? "" : (this.pictures[image] ??= this.picture(image)), facts(place.view, place.at));
  }

  picture(image) {
    const frame = el("figure");
    fetched("image", { ...this.asked, image }, this.signal)
      .then(async (response) => {
        const src = URL.createObjectURL(await response.blob());
        this.signal.addEventListener("abort", () => URL.revokeObjectURL(src));
        frame.append(el("img", { src, alt: "The image at these positions" }));
      })
      .catch((error) => frame.append(el("p.warning", {}, error.message)));
    return frame;
  }
}

function connect(area, views, inspector, signal) {
  let selected = null;
  const placeOf = (event) => {
    const token = event.target.closest?.("[data-at]");
    return token && { view: views[token.closest(".sequence").dataset.side], at: Number(token.dataset.at), pane: token.closest(".pane") };
  };
  const hover = (place) => {
    for (const view of views) view.mark("hovered", view === place?.view ? place.at : null);
    place?.view.reveal(place.at, place.pane);
    inspector.show(place ?? selected);
  };
  const select = (place) => {
    selected = place;
    for (const view of views) view.select(view === place?.view ? place.at : null);
    place?.view.reveal(place.at, place.pane);
    inspector.show(place);
    note({ token: place?.at, side: place?.view.side || null });
  };
  area.onmouseover = (event) => hover(placeOf(event));
  area.onmouseleave = () => hover(null);
  area.onclick = (event) => {
    const place = placeOf(event);
    if (getSelection().isCollapsed) select(place?.view === selected?.view && place?.at === selected?.at ? null : place);
  };
  area.onkey = (event) => {
    const step = event.shiftKey && { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const view = selected?.view ?? views[0];
    if (event.key === "Escape") select(null);
    else if (step) select({ view, at: Math.max(0, Math.min(view.s.ids.length - 1, selected ? selected.at + step : 0)) });
  };
  addEventListener("keydown", (event) => area.isConnected && !event.target.matches("input, select") && area.onkey(event), { signal });
  const [view, at] = [views[Number(state().side ?? 0)], Number(state().token)];
  if (view && Number.isInteger(at) && at >= 0 && at < view.s.ids.length) select({ view, at });
}

export async function rowsPage(main, signal, toolbar) {
  const asked = { row: state().row, step: state().step };
  const found = await ask("row", asked, signal);
  if (asked.row === "last") note({ row: found.row });
  toolbar.setRows(found.rows, found.row);
  const draw = () => {
    const views = found.sequences.map((sequence, side) => new SequenceView(sequence, side, showsSpaces));
    const area = el("div.sequences", {}, views.map((view) => view.root));
    const inspector = new Inspector(asked, signal);
    area.dataset.row = found.row;
    main.replaceChildren(el("div.row", {}, area, el("aside", {}, inspector.root, legend(draw))));
    connect(area, views, inspector, signal);
  };
  draw();
}
