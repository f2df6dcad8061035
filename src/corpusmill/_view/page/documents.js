// A document in a list: its first lines, and a button that opens it whole.

import { count, el, message, plural, visible } from "./base.js";
import { ask } from "./server.js";

export const heading = ({ source, tokens }, title, ...facts) =>
  el("small", {}, el("strong", {}, title), ["", ...facts.filter(Boolean), visible(source), plural(tokens, "token")].join(" · "));

/** `facts` stand in its heading. A very long document opens in parts, each twice as long as the last. */
export function documentEntry(excerpt, signal, ...facts) {
  const [text, problem] = [el("p.prose", { dir: "auto" }), el("p.problem", { role: "alert", hidden: true })];
  const toggle = el("button.plain", { onclick: () => (parts ? show(excerpt, 0) : open(1)) });
  const more = el("button.plain", { onclick: () => open(2 * parts) });
  let parts;
  const show = ({ text: start, shown, tokens }, opened) => {
    parts = opened;
    text.textContent = visible(start.trim()) + (shown < tokens ? "…" : "");
    text.className = parts ? "prose whole" : "prose excerpt";
    text.tabIndex = parts ? 0 : -1;
    Object.assign(toggle, { textContent: parts ? "Close" : "Open", ariaExpanded: String(parts > 0) });
    Object.assign(more, { textContent: `Show more than the first ${count(shown)} tokens`, hidden: !parts || shown === tokens });
    problem.hidden = true;
  };
  const open = (wanted) => ask("document", { document: excerpt.document, parts: wanted }, signal).then((found) => show(found, wanted), (error) => {
    problem.replaceChildren(...message(error.message));
    problem.hidden = false;
  });
  show(excerpt, 0);
  return el("li.entry.document", {}, heading(excerpt, ...facts), toggle, text, more, problem);
}
