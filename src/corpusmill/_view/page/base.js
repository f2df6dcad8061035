// What all pages share: building elements, and the page's state.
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

export const queryString = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, v]) => v != null && v !== "")).toString();

/** Returns the address of the current state with these changes. A null value removes its key. */
export const link = (changes) => "#" + queryString({ ...state(), ...changes });
export const go = (changes) => (location.hash = link(changes));
/** Changes the address without drawing the page again. Links that must carry the change listen for "statechange". */
export function replaceState(changes) {
  history.replaceState(null, "", link(changes));
  dispatchEvent(new Event("statechange"));
}

// These characters would be invisible, pass for a space, or change the direction of the text around them.
const HIDDEN = /(?![ \n\t])[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;

// Unicode has pictures for some of them, but many fonts lack those.
const codeOf = (character) => `⟨${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;

export const visible = (text) => text.replace(HIDDEN, codeOf);
export const oneLine = (text) => visible(text).replaceAll("\n", "↵").replaceAll("\t", "→");

/** Returns the nodes of a message, with its `commands` set as code. A backtick inside a name stays. */
export const message = (text) => text.split(/(?<![^\s(])`([^`]+)`/).map((part, n) => (n % 2 ? el("code", {}, part) : part));

export const card = (title, ...children) => el("section.card", {}, el("h2", {}, title), ...children);

export const tiles = (items) =>
  el("div.tiles", {}, items.map(([title, value, detail]) =>
    el("div.card.tile", {}, el("span", {}, title), el("strong", {}, value), el("small", {}, detail))));

export const table = (rows, header = null) => {
  const line = (tag) => (cells) => el("tr", {}, cells.map((cell) => el(tag, {}, typeof cell === "string" ? visible(cell) : cell)));
  return el("table", {}, header && el("thead", {}, line("th")(header)), el("tbody", {}, rows.map(line("td"))));
};

export const warning = (text) => el("p.warning", {}, el("strong", {}, "Warning "), message(visible(text)));

/** Returns a box that scrolls, also by the keyboard. */
export const scrolling = (ariaLabel, ...children) => el("div.scroll", { tabIndex: 0, role: "region", ariaLabel }, ...children);

/** Calls a function that draws elements again, and gives the focus to the new one with the old one's id. */
export async function keepingFocus(draw) {
  const focused = document.activeElement;
  await draw();
  if (focused.id && !focused.isConnected && document.activeElement === document.body) document.getElementById(focused.id)?.focus({ preventScroll: true });
}

/** Links to the batches in which a run has a row. The server lists no more than `most`. */
export function stepLinks(batches, stepsDone, most) {
  const links = (some) => some.flatMap((batch) =>
    [" ", el("a", { href: link({ token: null, until: null, ...batch, side: batch.side || null, page: "rows", text: null }) }, count(batch.step))]);
  const [done, due] = [true, false].map((isDone) => batches.filter(({ step }) => step <= stepsDone === isDone));
  return el("p.steps", {},
    done.length > 0 && el("span", {}, done.length > 1 ? "Trained on at steps" : "Trained on at step", links(done)),
    due.length > 0 && el("span", {}, due.length > 1 ? "Due at steps" : "Due at step", links(due)),
    batches.length === most && el("span", {}, `These are the first ${most}.`),
    !batches.length && "No step of this run has it.");
}
