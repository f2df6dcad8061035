// The card of one step's rows, each with all its documents. A spike's rows have their losses, and come worst first.

import { card, count, el, go, keepingFocus, link, message, oneLine, plural, state } from "./base.js";
import { decimals } from "./charts.js";
import { ask } from "./server.js";

const LINKED_SPIKES = 10;
const fileOf = (source) => source.slice(0, source.lastIndexOf(", ") + 2);

/** A row's own link opens its first document, and the others follow with a link each. */
function entry({ row, loss, documents, text }) {
  const opening = ({ token }) => ({ href: link({ page: "rows", row, ...(documents.length > 1 && { token, until: token }) }) });
  const named = (document, n) => {
    const file = fileOf(document.source);
    const source = n && file === fileOf(documents[n - 1].source) ? document.source.slice(file.length) : document.source;
    return [el("bdi", {}, oneLine(source)), documents.length > 1 && document.loss !== null && ` (${decimals(document.loss)})`];
  };
  return el("li", {},
    el("a.entry", opening(documents[0]),
      el("small", {}, loss !== null && el("strong.row-loss", {}, decimals(loss)), ` Row ${row} · `, named(documents[0], 0)),
      el("p.snippet", { dir: "auto" }, oneLine(text))),
    documents.length > 1 && el("p.documents", {}, "Also", documents.slice(1).map((document, n) => el("a", opening(document), named(document, n + 1)))));
}

/** Its box for the step is never drawn again, so typing is not disturbed. */
export class BatchCard {
  constructor(signal) {
    const box = el("input", { type: "number", min: 1, value: state().step ?? "", id: "step", onchange: () => go({ step: box.value }) });
    Object.assign(this, { signal, facts: el("small"), body: el("div"), spikes: el("p.steps", { id: "spikes" }), drawn: null });
    this.root = card([el("label", {}, "Batch of step", box), this.facts], this.spikes, this.body);
  }

  /** `marked` has the spikes of each curve, each a step and a value. */
  async update(marked) {
    const spikes = [...new Set(Object.values(marked).flat().map(([step]) => step))].sort((a, b) => a - b);
    const latest = spikes.slice(-LINKED_SPIKES);
    const links = latest.flatMap((step) => [" ", el("a", { id: `spike-${step}`, href: link({ step }) }, count(step))]);
    const title = latest.length < spikes.length ? "The latest spikes:" : spikes.length > 1 ? "Spikes:" : "Spike:";
    this.spikes.hidden = !spikes.length;
    keepingFocus(() => this.spikes.replaceChildren(el("span", {}, title, links)));
    if (!state().step) return this.body.replaceChildren(el("p.muted", {}, "Type a step, or choose one on a curve."));
    try {
      const found = await ask("batch", { step: state().step }, this.signal);
      this.facts.textContent = `${found.line ? `loss ${decimals(found.line.loss)}` : "not reached yet"} · ${plural(found.size, "row")}`;
      // The rows stay as they are, unless the step has been taken or undone since, and is a spike.
      if (this.drawn !== JSON.stringify(found.spike)) this.draw(found);
    } catch (error) {
      this.fail(error);
    }
  }

  draw({ step, size, rows, spike }) {
    this.drawn = JSON.stringify(spike);
    const [list, more] = [el("ol.entries"), el("button", {}, "More rows")];
    const add = (next) => {
      const entries = next.map(entry);
      list.append(...entries);
      more.hidden = list.childElementCount >= size;
      more.disabled = false;
      return entries[0];
    };
    more.onclick = () => {
      more.disabled = true;
      ask("batch", { step, from: list.childElementCount }, this.signal).then((found) => add(found.rows).firstChild.focus(), (error) => this.fail(error));
    };
    add(rows);
    this.body.replaceChildren(spike ? el("p.about-spike", {}, el("strong", {}, spike.headline), " ", spike.note) : "", el("div.scroll", {}, list, more));
  }

  fail(error) {
    [this.facts.textContent, this.drawn] = ["", null];
    if (!this.signal.aborted) this.body.replaceChildren(el("p.warning", { role: "alert" }, message(error.message)));
  }
}
