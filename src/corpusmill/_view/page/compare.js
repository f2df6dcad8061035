// The page of several runs: their curves overlaid, the settings that differ, and their scores.

import { card, count, el, go, keepingFocus, link, message, scrolling, state, table, visible, warning } from "./base.js";
import { curves, decimals, short } from "./charts.js";
import { ask, follow } from "./server.js";
import { explain, statusLine, unknown } from "./status.js";

const AXES = ["step", "tokens", "hours"]; // A point has these, and then its value.
const name = (run, number) => el(`span.swatch.run-${number}`, {}, visible(run.name));

/** The links stay from one answer to the next, since a click on one that is replaced gets lost. */
function updateLegend(list, runs) {
  const cleared = { step: null, row: null, file: null, seq_len: null, objective: null, packing: null };
  runs.forEach((run, number) => {
    const item = list.children[number] ?? list.appendChild(el("li", {},
      el("a", { id: `run-${number}`, href: link({ ...cleared, page: "run", run: number }) }, name(run, number)),
      el("div", {}, el("small"), el("p"), el("p.final"), el("p.why"))));
    const [progress, status, final, why] = item.lastChild.children;
    final.textContent = run.final;
    progress.textContent = run.steps ? `step ${count(run.step)} of ${count(run.steps)}` : "";
    status.replaceWith(statusLine(run.status));
    explain(why, run.status);
  });
}

function charts({ runs, charts }, axis) {
  return charts.map(({ title, unit, dots, lines: measured }, place) => {
    const lines = measured.map(([number, points]) => ({
      run: runs[number], kind: `run-${number}`, hasDots: dots, points: points.map((point) => [point[AXES.indexOf(axis)], point[3]]),
    }));
    const name = title[0].toUpperCase() + title.slice(1);
    const heading = el("span", {}, name, unit && el("small", {}, ` in ${unit}`));
    if (!lines.some((line) => line.points.length)) return card(heading, el("p.muted", {}, "No run has measured this yet."));
    const hasNamesake = charts.some((other, at) => at !== place && other.title === title);
    const label = hasNamesake ? `${name} of ${lines.map(({ run }) => run.name).join(", ")}` : name;
    const describe = ([along, value], { run }) => `${visible(run.name)}: ${decimals(value)} at ${axis === "step" ? `step ${count(along)}` : `${short(along)} ${axis}`}`;
    const { svg, readout } = curves({ label, lines, describe, hint: `by ${axis}`, leastX: axis === "hours" ? 1e-7 : 1 });
    return card([heading, readout], svg);
  });
}

const scoreCell = (cell) => (cell ? el("div", {}, el("strong", {}, cell[0]), el("br"), el("small", {}, visible(cell[1]))) : "–");

export async function comparePage(main, signal) {
  const axis = AXES.includes(state().by) ? state().by : "step";
  const choice = el("select", { id: "by", onchange: () => go({ by: choice.value }) }, AXES.map((each) => el("option", { selected: each === axis }, each)));
  const [notes, runs, drawn] = [el("div"), el("ul.runs"), el("div.cards")];
  const [scores, settings] = ["Scores", "Settings that differ"].map((title) => card(title, scrolling(title)));
  let shown = {};

  function show(found) {
    found ??= { ...shown, runs: shown.runs.map((run) => ({ ...run, status: unknown(run.status) })) };
    const changed = (part) => JSON.stringify(found[part]) !== JSON.stringify(shown[part]);
    const fill = (section, rows, otherwise) => {
      section.lastChild.style.setProperty("--runs", found.runs.length);
      section.lastChild.replaceChildren(rows.length ? table(rows, ["", ...found.runs.map(name)]) : el("p.muted", {}, message(visible(otherwise))));
    };
    updateLegend(runs, found.runs);
    notes.hidden = !found.notes.length;
    if (changed("notes")) notes.replaceChildren(...found.notes.map(warning));
    if (changed("charts")) keepingFocus(() => drawn.replaceChildren(...charts(found, axis)));
    if (changed("settings")) fill(settings, found.settings, "None do.");
    if (changed("scores") || changed("advice")) {
      fill(scores, found.scores.map(([title, ...cells]) => [title, ...cells.map(scoreCell)]), `There are none yet. Those of \`${found.advice}\` will show here.`);
    }
    shown = found;
  }

  show(await ask("compare", {}, signal));
  main.replaceChildren(notes, card(["Runs", el("label", {}, el("small", {}, "Curves by"), choice)], runs), drawn, el("div.stack.side-by-side", {}, scores, settings));
  follow("compare", signal, show);
}
