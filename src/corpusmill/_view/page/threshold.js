// One threshold of curation: its histogram, its controls, and the documents on either side of it.

import { card, count, el } from "./base.js";
import { frame, shape, short } from "./charts.js";
import { documentEntry } from "./documents.js";

const KEEP_STOPS = Array.from({ length: 100 }, (_, n) => `${n + 1}%`);
const LANGUAGES_NAMED = 3;
const exact = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 9 });

/** Rounds a value, but never so far that it lands on its limit or across it. */
function beside(value, limit = null) {
  if (Number.isInteger(value)) return count(value);
  const rounded = [4, 5, 6, 7].map((digits) => Number(value.toPrecision(digits)));
  return exact(rounded.find((each) => limit === null || Math.sign(each - limit) === Math.sign(value - limit)) ?? value);
}

/** Names an attribute's limits. Usual ones may be off for some languages, and that of `keep` is a score. */
export function limitsText({ name, usual }, limits, isGiven) {
  if (name === "keep" && limits.length) return `score ${beside(limits[0])}`;
  const isPartlyOff = !isGiven && usual.some(([limit]) => limit === null);
  return limits.map(exact).join(" or ") + (isPartlyOff ? " or off" : "");
}

/** A comma parts thousands in 1,000, and is the decimal sign in 4,5 and 0,125. */
const typed = (text) => (/^[1-9]\d{0,2}(,\d{3})+(\.\d+)?$/.test(text) ? text.replaceAll(",", "") : text.replaceAll(",", "."));

/** Returns how many bins lie below a value. The bins may differ in width, and are drawn alike. */
function binsBelow(edges, value) {
  const bin = edges.findLastIndex((edge) => edge <= value);
  return bin < 0 || bin === edges.length - 1 ? Math.max(bin, 0) : bin + (value - edges[bin]) / (edges[bin + 1] - edges[bin]);
}

/** Draws an attribute with a line at each limit. The red part of a bar is what is dropped of it. A small one has no axes. */
export function thresholded({ name, edges, counts }, { limits, bars }, isSmall) {
  const most = Math.max(...counts, 1);
  let chart;
  if (isSmall) {
    const [x, y] = [(bin) => (200 * bin) / counts.length, (n) => 44 - (42 * n) / most];
    const svg = shape("svg", { viewBox: "-1 0 202 44", class: "chart", "aria-hidden": true });
    chart = { svg, x, y, upright: (bin) => shape("line", { class: "chosen", x1: x(bin), x2: x(bin), y1: 0, y2: 44 }) };
  } else {
    chart = frame(`Documents by ${name}`, [0, counts.length], [0, most * 1.05], { titleOf: (bin) => short(edges[bin]) });
  }
  const { svg, x, y, upright } = chart;
  counts.forEach((n, bin) => {
    const range = bin === counts.length - 1 ? `${edges[bin]} or more` : bin ? `from ${edges[bin]} to under ${edges[bin + 1]}` : `under ${edges[1]}`;
    let top = y(0);
    for (const [part, kind, fate] of [[bars[bin], "bar dropped", "beyond"], [n - bars[bin], "bar", "within"]]) {
      if (!part) continue;
      const height = Math.max(1.5, y(0) - y(part)); // A few documents beside many must still show.
      const size = { x: x(bin), width: (x(1) - x(0)) * 0.88, y: (top -= height), height };
      svg.append(shape("rect", { class: kind, ...size }, shape("title", {}, `${count(part)} ${fate} the threshold, ${range}`)));
    }
  });
  svg.append(...limits.map((limit) => upright(binsBelow(edges, limit))));
  return svg;
}

/** Says which languages each usual limit is for, if they differ. */
function byLanguage(usual) {
  const named = (codes) => codes.slice(0, LANGUAGES_NAMED).join(", ") + (codes.length > LANGUAGES_NAMED ? ` and ${codes.length - LANGUAGES_NAMED} more` : "");
  return usual.length > 1 && el("small", { id: "by-language" }, `Usual: ${usual.map(([limit, codes]) => `${limit ?? "off"} for ${named(codes)}`).join("; ")}.`);
}

/**
 * The controls of one threshold. Without a limit of its own it has the usual ones if `isUsual`, and else is off.
 * `onMove` gets each limit as text, or null for none. `onRest` follows when the slider is let go.
 */
export function controls({ name, edges, usual }, given, isUsual, onMove, onRest) {
  const usualLimits = usual.map(([limit]) => limit).filter((limit) => limit !== null);
  const stops = name === "keep" ? KEEP_STOPS : edges.map((edge) => String(name === "language-share" ? Math.max(0.01, Math.min(1, edge)) : edge));
  // A slider that is dragged away and back has no "change", although its limit is now a stop.
  const slider = el("input", { type: "range", id: "slider", min: 0, max: stops.length - 1, ariaLabel: `Threshold of ${name}`,
    oninput: () => onMove((box.value = slider.ariaValueText = stops[slider.value])), onchange: onRest, onpointerup: onRest });
  const box = el("input", { type: "text", id: "limit", inputMode: "decimal", size: 10, onchange: () => set(typed(box.value.trim()) || null) });
  box.placeholder = (isUsual && usualLimits.join(" or ")) || "off";
  box.setAttribute("aria-describedby", "problem");
  const display = (limit) => {
    box.value = limit ?? "";
    const number = parseFloat(limit ?? box.placeholder) / (limit?.endsWith("%") ? 100 : 1);
    const place = name === "keep" ? 100 * number - 1 : binsBelow(edges, number);
    slider.value = Number.isNaN(number) ? (name.startsWith("max-") ? stops.length : 0) : Math.round(place);
    slider.ariaValueText = limit ?? box.placeholder;
  };
  const set = (limit) => {
    display(limit);
    onMove(limit);
    onRest();
  };
  display(given);
  const button = (id, title, limit) => el("button", { id, onclick: () => set(limit) }, title);
  return el("div.threshold", {}, slider, el("label", {}, name === "keep" ? "Keep" : "Threshold", box),
    usualLimits.length > 0 && button("usual", "Usual", isUsual ? null : String(usualLimits[0])),
    /^(min|max)-/.test(name) && button("off", "Off", "off"), byLanguage(usual));
}

/** Returns the cards of the documents that are nearest to their thresholds. */
export function neighbours({ dropped, kept }, signal) {
  const list = (title, found, isWithin) => {
    const entry = (each) => documentEntry(each, signal, beside(each.value, each.limit),
      each.limit !== null && `threshold ${exact(each.limit)}`, each.language && `language ${each.language}`, isWithin && !each.is_kept && "another choice drops it");
    return card(title, found.length ? el("ol.entries", {}, found.map(entry)) : el("p.muted", {}, "There are none."));
  };
  return [list("Just beyond the threshold", dropped, false), list("Just within it", kept, true)];
}
