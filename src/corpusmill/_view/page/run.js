// The page of a run: curves that follow it live, and the batch of any step.

import { ask, card, count, el, go, link, oneLine, plural, state, table, tiles } from "./base.js";
import { curve } from "./charts.js";

const EVERY = 2000; // milliseconds

function curves(found, chosen) {
  const { last, steps, validation } = found;
  if (!last) return [card("Waiting for the first step")];
  const chart = (label, more, options) => {
    const { svg, readout } = curve({ label, steps: Math.max(last.step, 2), chosen, pick: (step) => go({ step }), ...options });
    return card([el("span", {}, label, more), readout], svg);
  };
  const [measuredAt, measured] = validation.at(-1) ?? [];
  const extra = Object.entries(found.extra ?? {}); // An objective or an evaluator may add metrics.
  const isOccasional = (points) => points[0][0] === 0 || points.length < last.step / 2; // Only an evaluator measures step 0.
  return [
    tiles([
      ["Step", count(last.step), `of ${count(steps)}`],
      ["Loss", last.loss.toFixed(3), `learning rate ${last.lr.toExponential(1)}`],
      ["Validation loss", measured?.toFixed(3) ?? "–", validation.length ? `at step ${count(measuredAt)}` : "not measured yet"],
      ["Speed", count(last.tokens_per_second), "tokens a second"],
      ...extra.map(([title, points]) => [title, points.at(-1)[1].toFixed(3), `at step ${count(points.at(-1)[0])}`]),
    ]),
    el("div.cards", {},
      chart("Loss", validation.length > 0 && el("span.second", {}, "● validation"), { points: found.loss, dots: validation, format: (v) => v.toFixed(3) }),
      chart("Speed", "", { points: found.speed, format: (v) => `${count(v)} tokens a second`, fromZero: true }),
      ...extra.map(([title, points]) => chart(title, "", { points, dots: isOccasional(points) ? points : [], format: (v) => v.toFixed(3) }))),
  ];
}

function stepBox() {
  const number = el("input", { type: "number", min: 1, value: state().step, id: "step", onchange: () => go({ step: number.value }) });
  return el("label", {}, "Batch of step", number);
}

function batch({ line, size, rows }) {
  const listed = rows.length < size ? `, the first ${rows.length} listed` : "";
  const facts = `${line ? `loss ${line.loss.toFixed(3)}` : "not reached yet"} · ${plural(size, "row")}${listed}`;
  const entry = ([source, pieces, text], row) =>
    el("li", {}, el("a.entry", { href: link({ page: "rows", row }) },
      el("small", {}, `Row ${row} · ${oneLine(source)}${pieces > 1 ? ` and ${pieces - 1} more` : ""}`),
      el("p.snippet", { dir: "auto" }, oneLine(text))));
  return card([stepBox(), el("small", {}, facts)], el("ol.entries.scroll", {}, rows.map(entry)));
}

export async function runPage(main, signal) {
  const chosen = Number(state().step);
  const failed = (error) => card(stepBox(), el("p.warning", { role: "alert" }, error.message));
  let [found, listed] = await Promise.all([
    ask("curves", {}, signal),
    state().step && ask("batch", { step: state().step }, signal).then(batch, failed),
  ]);
  signal.throwIfAborted();
  const [live, hadFocus] = [el("div.stack", {}, curves(found, chosen)), document.activeElement.id === "step"];
  main.replaceChildren(live, el("div.cards", {}, listed, card("Settings", el("div.scroll", {}, table(found.settings)))));
  if (listed) {
    listed.querySelector(".entry, .warning").scrollIntoView({ block: "nearest" });
    if (hadFocus) listed.querySelector("input").focus();
  }
  const timer = setInterval(async () => {
    const now = await ask("curves", {}, signal).catch(() => found);
    if (JSON.stringify([now.last, now.steps]) !== JSON.stringify([found.last, found.steps])) live.replaceChildren(...curves((found = now), chosen));
  }, EVERY);
  signal.addEventListener("abort", () => clearInterval(timer));
}
