// Elements, questions to the server, and the state, which lives in the address so that links work.

/** Children that are strings become text, never markup. */
export function el(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = Object.assign(document.createElement(name), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export const count = (n) => Math.round(n).toLocaleString("en-US");
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const encoded = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, v]) => v != null && v !== "")).toString();

export const link = (changes) => "#" + encoded({ ...state(), ...changes });
export const go = (changes) => (location.hash = link(changes));
/** Changes the address without drawing again. */
export const note = (changes) => history.replaceState(null, "", link(changes));

export async function fetched(question, extra = {}, signal = undefined) {
  const { seq_len, objective, packing, file } = state();
  const query = encoded({ seq_len, objective, packing, file, ...extra });
  let response;
  try {
    response = await fetch(`api/${question}?${query}`, { signal });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Error("The viewer has stopped. Start it again with `corpusmill view`, then reload.");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export const ask = async (...given) => (await fetched(...given)).json();

// What would be invisible, or would turn the text around it.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u200e\u200f\u2028-\u202f\u2060-\u2069\ufeff]/g;

function sign(character) {
  const code = character.charCodeAt(0);
  if (code < 0x20) return String.fromCharCode(0x2400 + code);
  return code === 0xa0 ? "⍽" : `⟨${code.toString(16).toUpperCase().padStart(4, "0")}⟩`;
}

export const visible = (text) => text.replace(HIDDEN, sign);
export const oneLine = (text) => visible(text).replaceAll("\n", "↵").replaceAll("\t", "→");

/** A message, with its `commands` set as code. */
export const message = (text) => text.split("`").map((part, n) => (n % 2 ? el("code", {}, part) : part));

export const card = (title, ...children) => el("section.card", {}, el("h2", {}, title), ...children);

export const tiles = (items) =>
  el("div.tiles", {}, items.map(([title, value, detail]) =>
    el("div.card.tile", {}, el("span", {}, title), el("strong", {}, value), el("small", {}, detail))));

export const table = (rows) =>
  el("table", {}, el("tbody", {}, rows.map((cells) =>
    el("tr", {}, cells.map((cell) => el("td", {}, typeof cell === "string" ? visible(cell) : cell))))));
