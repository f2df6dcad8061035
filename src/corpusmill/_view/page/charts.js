// Histograms and curves, in SVG.

import { count, el } from "./base.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [46, 16, 10, 26];
export const short = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 }).format;
const pointedAt = new Map(); // A chart that is drawn again keeps its pointer. The key is its label.
let underMouse; // This is the label and the hint of the chart that the mouse is on.

/** Writes a number that would be too long, or all zeros, with an exponent. */
const unlessExtreme = (format) => (value) =>
  (value && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e12) ? Number(value.toPrecision(3)).toExponential() : format(value));
export const decimals = (value) => (value == null ? "–" : unlessExtreme((n) => n.toFixed(3))(value));

export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** About five round numbers between two values. */
function ticks(low, high, least) {
  const rough = Math.max((high - low) / 6, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step);
}

/** Returns axes. On a phone they are narrower, so that their numbers are not scaled down. */
export function frame(label, [x0, x1], [y0, y1], { leastX = 1, leastY = 1, titleOf = short } = {}) {
  const [width, height] = [Math.max(260, Math.min(640, innerWidth - 60)), 240];
  const x = (value) => LEFT + ((value - x0) / (x1 - x0)) * (width - LEFT - RIGHT);
  const y = (value) => height - BOTTOM - ((value - y0) / (y1 - y0)) * (height - TOP - BOTTOM);
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, class: "chart", role: "img", "aria-label": label });
  for (const value of ticks(y0, y1, leastY)) {
    svg.append(shape("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, unlessExtreme(short)(value)));
  }
  for (const value of ticks(x0, x1, width < 400 ? Math.max(leastX, (x1 - x0) / 4) : leastX)) {
    svg.append(shape("text", { x: x(value), y: height - 6, "text-anchor": "middle" }, titleOf(value)));
  }
  const upright = (value) => shape("line", { class: "chosen", x1: x(value), x2: x(value), y1: TOP, y2: height - BOTTOM });
  return { svg, x, y, upright };
}

export function histogram({ counts, width, of, longest }) {
  const end = counts.length * width;
  const { svg, x, y } = frame(`Tokens in a ${of}`, [0, end], [0, Math.max(...counts) * 1.05]);
  counts.forEach((n, bin) => {
    const upTo = bin === counts.length - 1 ? Math.max(longest, end) : (bin + 1) * width;
    const size = { x: x(bin * width) + 1, width: x(width) - x(0) - 2, y: y(n), height: y(0) - y(n) };
    svg.append(shape("rect", { class: "bar", rx: 2, ...size }, shape("title", {}, `${count(n)} of ${count(bin * width + 1)} to ${count(upTo)} tokens`)));
  });
  return svg;
}

/**
 * Draws `lines`, each with `points` of [x, y], a `kind` for its colour, and perhaps `hasDots`.
 * Each of the points `rings` is marked as a spike.
 * The pointer takes the nearest point, so a spike is easy to hit. The arrow keys move it too.
 */
export function curves({ label, lines, rings = [], describe, hint, chosen, pick, fromZero, leastX }) {
  lines = lines.filter((line) => line.points.length);
  const all = lines.flatMap((line, number) => line.points.map((point, index) => ({ point, number, index })));
  const values = all.map(({ point }) => point[1]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (fromZero ? high : high - low) * 0.06 || 1;
  const end = Math.max(...lines.map((line) => line.points.at(-1)[0]), 2 * (leastX ?? 1));
  const { svg, x, y, upright } = frame(label, [0, end], [fromZero ? 0 : low - margin, high + margin], { leastX, leastY: Math.abs(high) * 1e-4 });
  if (chosen) svg.append(upright(chosen));
  for (const { points, kind = "", hasDots } of lines) {
    const path = points.map(([along, value]) => `${x(along).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
    const dots = hasDots || points.length === 1 ? points.filter((_, n) => n % Math.ceil(points.length / 60) === 0) : [];
    svg.append(shape("polyline", { class: `curve ${kind}`, points: path }),
      ...dots.map(([along, value]) => shape("circle", { class: `dot ${kind}`, cx: x(along), cy: y(value), r: 3 })));
  }
  svg.append(...rings.map(([along, value]) => shape("circle", { class: "spike", "data-step": along, cx: x(along), cy: y(value), r: 5.5 })));
  const pointer = svg.appendChild(shape("circle", { class: "pointer", r: 4.5, cx: -9 }));
  const readout = el("small.readout", { ariaLive: "polite" }, hint);
  const least = (among, distance) => among.reduce((best, each) => (distance(each) < distance(best) ? each : best));
  const onLine = (number, along) => least(all.filter((each) => each.number === number), ({ point }) => Math.abs(point[0] - along));
  let current;
  const moveTo = (place) => {
    current = place;
    pointedAt.set(label, place);
    pointer.setAttribute("cx", x(place.point[0]));
    pointer.setAttribute("cy", y(place.point[1]));
    readout.textContent = describe(place.point, lines[place.number]);
  };
  svg.onmousemove = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    moveTo(least(all, ({ point }) => Math.hypot(x(point[0]) - at.x, (y(point[1]) - at.y) / (pick ? 5 : 1))));
    underMouse = label + hint;
  };
  svg.onmouseleave = () => (underMouse = null);
  // An update moves the curve below the mouse, and a click still opens the step that is being read.
  svg.onclick = (event) => {
    if (underMouse !== label + hint) svg.onmousemove(event);
    pick?.(current.point[0]);
  };
  const pointAgain = () => {
    const { number = 0, point = [chosen || end] } = pointedAt.get(label) ?? {};
    if (!current) moveTo(onLine(Math.min(number, lines.length - 1), point[0]));
  };
  svg.addEventListener("focus", pointAgain);
  if (underMouse === label + hint) pointAgain();
  svg.onkeydown = (event) => {
    const { points } = lines[current.number];
    const far = Math.ceil(points.length / 10);
    const along = { ArrowLeft: -1, ArrowRight: 1, PageUp: -far, PageDown: far, Home: -Infinity, End: Infinity }[event.key];
    const across = { ArrowUp: lines.length - 1, ArrowDown: 1 }[event.key];
    if (along) moveTo(onLine(current.number, points[Math.max(0, Math.min(points.length - 1, current.index + along))][0]));
    else if (across !== undefined) moveTo(onLine((current.number + across) % lines.length, current.point[0]));
    else if (event.key === "Enter") pick?.(current.point[0]);
    else return;
    event.preventDefault();
  };
  svg.setAttribute("tabindex", 0);
  svg.id = `chart-${label}`;
  return { svg, readout };
}
