// What all pages share: building elements, requests to the server, and the page's state.
// The state lives in the address, after the #, so that links and the back button work.

/** Builds an element from a tag such as "div.card". A child that is a string becomes text, never markup. */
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

const queryString = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, v]) => v != null && v !== "")).toString();

/** Returns the address of the current state with these changes. A null value removes its key. */
export const link = (changes) => "#" + queryString({ ...state(), ...changes });
export const go = (changes) => (location.hash = link(changes));
/** Changes the address without drawing the page again. */
export const replaceState = (changes) => history.replaceState(null, "", link(changes));

/** Requests a route of the server with the current layout, and throws the server's message if it fails. */
export async function request(route, extra = {}, signal = undefined) {
  const { seq_len, objective, packing, file } = state();
  const query = queryString({ seq_len, objective, packing, file, ...extra });
  let response;
  try {
    response = await fetch(`api/${route}?${query}`, { signal });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Error("The viewer has stopped. Start it again with `corpusmill view`, then reload.");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export const ask = async (...args) => (await request(...args)).json();

// These characters would be invisible, or would change the direction of the text around them.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\xa0\xad\u200b\u200e\u200f\u2028-\u202f\u2060-\u2069\ufeff]/g;

function symbolFor(character) {
  const code = character.charCodeAt(0);
  if (code < 0x20) return String.fromCharCode(0x2400 + code);
  return code === 0xa0 ? "⍽" : `⟨${code.toString(16).toUpperCase().padStart(4, "0")}⟩`;
}

export const visible = (text) => text.replace(HIDDEN, symbolFor);
export const oneLine = (text) => visible(text).replaceAll("\n", "↵").replaceAll("\t", "→");

/** Returns the nodes of a message, with its `commands` set as code. */
export const message = (text) => text.split("`").map((part, n) => (n % 2 ? el("code", {}, part) : part));

export const card = (title, ...children) => el("section.card", {}, el("h2", {}, title), ...children);

export const tiles = (items) =>
  el("div.tiles", {}, items.map(([title, value, detail]) =>
    el("div.card.tile", {}, el("span", {}, title), el("strong", {}, value), el("small", {}, detail))));

export const table = (rows) =>
  el("table", {}, el("tbody", {}, rows.map((cells) =>
    el("tr", {}, cells.map((cell) => el("td", {}, typeof cell === "string" ? visible(cell) : cell))))));
