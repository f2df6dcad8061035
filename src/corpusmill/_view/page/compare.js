// The page of several runs: their curves overlaid, the settings that differ, and their scores.

import { card, count, el, go, keepingFocus, link, scrolling, state, table, visible, warning } from "./base.js";
import { curves, short } from "./charts.js";
import { ask, follow } from "./server.js";
import { statusLine } from "./status.js";

const AXES = ["step", "tokens", "hours"]; // A point has these, and then its value.
const name = (run, number) => el(`span.swatch.run-${number}`, {}, visible(run.name));

/** The links stay from one answer to the next, since a click on one that is replaced gets lost. */
function updateLegend(list, runs) {
  const cleared = { step: null, row: null, file: null, seq_len: null, objective: null, packing: null };
  runs.forEach((run, number) => {
    const item = list.children[number] ?? list.appendChild(el("li", {},
      el("a", { id: `run-${number}`, href: link({ ...cleared, page: "run", run: number }) }, name(run, number)), el("small"), el("p")));
    item.children[1].textContent = `step ${count(run.step)} of ${count(run.steps)}`;
    item.lastChild.replaceWith(statusLine(run.status, false));
  });
}

function charts({ runs, unit }, axis) {
  return [["validation", "Validation loss"], ["loss", "Training loss"]].map(([metric, label]) => {
    const lines = runs.map((run, number) => ({
      run, kind: `run-${number}`, hasDots: metric === "validation", points: run[metric].map((point) => [point[AXES.indexOf(axis)], point[3]]),
    }));
    const title = el("span", {}, label, el("small", {}, ` in ${unit}`));
    if (!lines.some((line) => line.points.length)) return card(title, el("p.muted", {}, "No run has measured this yet."));
    const describe = ([along, value], { run }) => `${visible(run.name)}: ${value.toFixed(3)} at ${axis === "step" ? `step ${count(along)}` : `${short(along)} ${axis}`}`;
    const { svg, readout } = curves({ label, lines, describe, hint: `by ${axis}`, leastX: axis === "hours" ? 1e-7 : 1 });
    return card([title, readout], svg);
  });
}

export async function comparePage(main, signal) {
  const axis = AXES.includes(state().by) ? state().by : "step";
  const choice = el("select", { id: "by", onchange: () => go({ by: choice.value }) }, AXES.map((each) => el("option", { selected: each === axis }, each)));
  const [notes, runs, drawn] = [el("div"), el("ul.runs"), el("div.cards")];
  const [settings, scores] = ["Settings that differ", "Scores"].map((title) => card(title, scrolling(title)));
  let shown = {};

  function show(found) {
    found ??= { ...shown, runs: shown.runs.map((run) => ({ ...run, status: { ...run.status, state: "unknown" } })) };
    const content = ({ runs = [], ...rest }) => JSON.stringify([runs.map((run) => ({ ...run, status: null })), rest]);
    keepingFocus(() => {
      updateLegend(runs, found.runs);
      if (content(found) === content(shown)) return;
      const sideBySide = (rows, otherwise) => (rows.length ? table(rows, ["", ...found.runs.map(name)]) : el("p.muted", {}, otherwise));
      notes.hidden = !found.notes.length;
      notes.replaceChildren(...found.notes.map(warning));
      drawn.replaceChildren(...charts(found, axis));
      settings.lastChild.replaceChildren(sideBySide(found.settings, "None do."));
      scores.lastChild.replaceChildren(sideBySide(found.scores, "There are none yet. Those of corpusmill eval will show here."));
    });
    shown = found;
  }

  show(await ask("compare", {}, signal));
  main.replaceChildren(notes, card(["Runs", el("label", {}, el("small", {}, "Curves by"), choice)], runs), drawn, el("div.cards", {}, settings, scores));
  follow("compare", signal, show);
}
