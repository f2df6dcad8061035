// The page of a run: its state and curves, which follow it live, its samples, and the batch of any step.

import { card, count, el, go, keepingFocus, message, scrolling, state, table, tiles, visible } from "./base.js";
import { BatchCard } from "./batch.js";
import { curves, decimals } from "./charts.js";
import { ask, follow } from "./server.js";
import { explain, statusLine, unknown } from "./status.js";

function headline({ last, steps, validation, status, extra = {} }) {
  const [measuredAt, measured] = validation.at(-1) ?? [];
  return tiles([
    ["Step", count(last.step), `of ${count(steps)}`],
    ["Loss", decimals(last.loss), `learning rate ${last.lr.toExponential(1)}`],
    ["Validation loss", decimals(measured), validation.length ? `at step ${count(measuredAt)}` : "not measured"],
    status.state === "training" ? ["Speed", count(last.tokens_per_second), "tokens a second"] : ["Speed", "–", status.state === "unknown" ? "not known" : "no step is being taken"],
    ...Object.entries(extra).map(([title, points]) => [title, decimals(points.at(-1)[1]), `at step ${count(points.at(-1)[0])}`]),
  ]);
}

function charts({ last, loss, spikes, speed, validation, lr, grad_norm, extra = {} }, hasBatches) {
  const chart = (label, lines, { legend = [], format = decimals, fromZero = false, rings = [] } = {}) => {
    const isSpike = (step, line) => line.points === lines[0].points && rings.some(([at]) => at === step);
    const { svg, readout } = curves({
      label, lines, rings, fromZero, chosen: Number(state().step),
      describe: ([step, value], line) => `Step ${count(step)}: ${format(value)}${isSpike(step, line) ? ", a spike" : ""}`,
      hint: hasBatches ? "Click a step to see its batch" : "",
      pick: hasBatches ? (step) => go({ step: Math.max(1, step) }) : undefined,
    });
    return card([el("span", {}, label, legend, rings.length > 0 && el("span.spike", {}, "○ spike")), readout], svg);
  };
  const isOccasional = (points) => points[0][0] === 0 || points.length < Math.min(last.step, 1400) / 2; // Only an evaluator measures step 0.
  const legend = validation.length > 0 && el("span.second", {}, "● validation");
  return [
    chart("Loss", [{ points: loss }, { points: validation, kind: "second", hasDots: true }], { legend, rings: spikes.loss }),
    ...Object.entries(extra).map(([title, points]) => chart(title, [{ points, ...(isOccasional(points) && { kind: "second", hasDots: true }) }])),
    chart("Learning rate", [{ points: lr }], { format: (value) => value.toExponential(2), fromZero: true }),
    // A step whose gradient has overflowed logs none.
    ...(grad_norm.length ? [chart("Gradient norm", [{ points: grad_norm }], { legend: el("small", {}, " before clipping"), fromZero: true, rings: spikes.grad_norm })] : []),
    chart("Speed", [{ points: speed }], { format: (value) => `${count(value)} tokens a second`, fromZero: true }),
  ];
}

/** The card of what the model made of one prompt, from the newest step back. */
class SamplesCard {
  constructor(signal) {
    this.choice = el("select", { id: "prompt", onchange: () => this.draw() });
    Object.assign(this, { signal, steps: [], body: scrolling("Samples") });
    this.root = card(["Samples", el("label", {}, el("small", {}, "Prompt"), this.choice)], this.body);
  }

  async update() {
    const { steps } = await ask("samples", {}, this.signal);
    if (this.body.firstChild && JSON.stringify(steps) === JSON.stringify(this.steps)) return;
    this.steps = steps;
    while (this.choice.length < (steps.at(-1)?.samples.length ?? 0)) this.choice.append(el("option", {}, this.choice.length + 1));
    this.draw();
  }

  draw() {
    const part = ({ text, is_written, original }) => {
      if (!is_written) return el("span.given", {}, visible(text));
      if (original == null) return el("span.written", {}, visible(text));
      return text === original ? el("span.written.right", {}, visible(text)) : [el("del", {}, visible(text)), el("ins", {}, visible(original))];
    };
    const entry = ({ step, samples }) => el("li.entry", {},
      el("small", {}, `Step ${count(step)}`), el("p.prose", { dir: "auto" }, (samples[this.choice.selectedIndex] ?? []).flatMap(part)));
    const isMasked = this.steps[0]?.samples.flat().some((each) => each.original != null);
    this.choice.parentElement.hidden = !this.steps.length;
    this.body.replaceChildren(...(this.steps.length
      ? [isMasked ? el("small", {}, "A right guess is green. A wrong one is struck out, before the original.") : "", el("ol.entries.samples", {}, this.steps.toReversed().map(entry))]
      : [el("p.muted", {}, "There are none yet. A run writes them when it measures its validation loss, except under fsdp or tensor parallelism and on XLA or Gaudi.")]));
  }
}

export async function runPage(main, signal, { about }) {
  const hasBatches = about.pages.includes("rows");
  const [status, why, figures, caveats] = [el("div"), el("p.why"), el("div"), el("ul.caveats")];
  const [above, below] = [el("div.cards"), el("div.cards")]; // The batch stands between the charts, near the loss.
  const [mixture, scores, origin, settings] = ["Mixture", "Scores", "How it began", "Settings"].map((title) => card(title, scrolling(title)));
  origin.classList.add("origin");
  scores.classList.add("wide");
  scores.append(caveats);
  const [batch, samples] = hasBatches ? [new BatchCard(signal), new SamplesCard(signal)] : [];
  const fill = (section, rows, header) => {
    section.hidden = !rows.length;
    section.querySelector(".scroll").replaceChildren(table(rows, header));
  };
  mixture.hidden = true;
  let shown = {};

  async function show(found) {
    found ??= { ...shown, status: unknown(shown.status) };
    const changed = (...names) => names.some((name) => JSON.stringify(found[name]) !== JSON.stringify(shown[name]));
    const [hasStepped, hasOtherState] = [changed("last", "steps"), found.status.state !== shown.status?.state];
    status.replaceChildren(statusLine(found.status));
    explain(why, found.status);
    if (hasStepped || hasOtherState) figures.replaceChildren(found.last ? headline(found) : card("No step has been taken"));
    if (hasStepped) {
      const drawn = found.last ? charts(found, hasBatches) : [];
      keepingFocus(() => {
        above.replaceChildren(...drawn.slice(0, 2));
        below.replaceChildren(...drawn.slice(2));
      });
    }
    if (changed("scores")) fill(scores, found.scores, ["Data", "Measure", "Score", "Baseline", "Step"]);
    if (changed("caveats")) caveats.replaceChildren(...found.caveats.map(([data, caveat]) => el("li", {}, message(visible(`${data}: ${caveat}`)))));
    if (changed("origin")) fill(origin, found.origin);
    if (changed("settings")) fill(settings, found.settings);
    shown = found;
    if (!hasBatches || !(hasStepped || hasOtherState) || found.status.state === "unknown") return;
    const updateMixture = async () => {
      const [header, ...rows] = (await ask("mixture", {}, signal)).table;
      fill(mixture, rows, header);
    };
    // The curves must show even if the corpora are gone. The batch's card then says why.
    await Promise.allSettled([batch.update(found.spikes), samples.update(), about.files && updateMixture()]);
  }

  await show(await ask("curves", {}, signal));
  signal.throwIfAborted();
  main.replaceChildren(status, why, figures, above, el("div.cards", {}, batch?.root, samples?.root, scores), below, el("div.cards", {}, origin, settings, mixture));
  batch?.root.querySelector(".entry, .warning")?.scrollIntoView({ block: "nearest" });
  follow("curves", signal, show);
}
