// A histogram and a curve, in SVG.

import { count, el } from "./base.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [640, 240, 52, 16, 10, 26];
const short = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 }).format;

function shape(tag, attributes, ...children) {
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

function frame(label, [x0, x1], [y0, y1], leastY) {
  const x = (value) => LEFT + ((value - x0) / (x1 - x0)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((value - y0) / (y1 - y0)) * (HEIGHT - TOP - BOTTOM);
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "chart", role: "img", "aria-label": label });
  for (const value of ticks(y0, y1, leastY)) {
    svg.append(shape("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, short(value)));
  }
  for (const value of ticks(x0, x1, 1)) {
    svg.append(shape("text", { x: x(value), y: HEIGHT - 6, "text-anchor": "middle" }, short(value)));
  }
  return { svg, x, y };
}

export function histogram({ counts, width, of, longest }) {
  const end = counts.length * width;
  const { svg, x, y } = frame(`Tokens in a ${of}`, [0, end], [0, Math.max(...counts) * 1.05], 1);
  counts.forEach((n, bin) => {
    const upTo = bin === counts.length - 1 ? Math.max(longest, end) : (bin + 1) * width;
    const size = { x: x(bin * width) + 1, width: x(width) - x(0) - 2, y: y(n), height: y(0) - y(n) };
    svg.append(shape("rect", { class: "bar", rx: 2, ...size }, shape("title", {}, `${count(n)} of ${count(bin * width + 1)} to ${count(upTo)} tokens`)));
  });
  return svg;
}

/** `points` and `dots` are [step, value]. A click picks the nearest point, so a spike is easy to hit. */
export function curve({ label, points, dots = [], steps, chosen, format, pick, fromZero }) {
  const values = [...points, ...dots].map(([, value]) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (fromZero ? high : high - low) * 0.06 || 1;
  const { svg, x, y } = frame(label, [0, steps], [fromZero ? 0 : low - margin, high + margin], 1e-6);
  const path = (line) => line.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
  if (chosen) svg.append(shape("line", { class: "chosen", x1: x(chosen), x2: x(chosen), y1: TOP, y2: HEIGHT - BOTTOM }));
  svg.append(shape("polyline", { class: "curve", points: path(points) }), shape("polyline", { class: "curve second", points: path(dots) }),
    ...dots.slice(-60).map(([step, value]) => shape("circle", { class: "dot", cx: x(step), cy: y(value), r: 3 })));
  const pointer = svg.appendChild(shape("circle", { class: "pointer", r: 4.5, cx: -9 }));
  const readout = el("small.readout", {}, "Click a step to see its batch");
  const nearest = (event) => {
    const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const distance = ([step, value]) => Math.hypot(x(step) - at.x, (y(value) - at.y) / 5);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  };
  svg.onmousemove = (event) => {
    const [step, value] = nearest(event);
    pointer.setAttribute("cx", x(step));
    pointer.setAttribute("cy", y(value));
    readout.textContent = `Step ${count(step)}: ${format(value)}`;
  };
  svg.onclick = (event) => pick(nearest(event)[0]);
  return { svg, readout };
}
