// The page of search results. The server searches for a moment, and says where the next request starts.

import { card, count, el, link, oneLine, plural, state, stepLinks, warning } from "./base.js";
import { ask } from "./server.js";

const RESULTS_PER_PAGE = 30;
const ROWS_MAY_BE_CUT = "A phrase is found across a row's end only if its rest begins the next row. In shuffled or best-fit rows, try a shorter one.";
let lastSearch = {}; // The last search is shown again on coming back from one of its results.

const linkTo = (target) => ({ href: link({ ...target, side: target.side || null, page: "rows", text: null }) });
const isGap = (note) => note.startsWith("Not searched");

/** Links to the further rows that a document's matches touch. The server lists only the first. */
function otherRows({ target, others = [], rows }) {
  const links = others.flatMap((other) => [" ", el("a", linkTo({ ...target, ...other }), count(other.row))]);
  const unlisted = rows - 1 - others.length;
  return others.length > 0 && el("p.steps.others", {},
    el("span", {}, others.length > 1 ? "Also in rows" : "Also in row", links, unlisted > 0 && ` and ${count(unlisted)} more`));
}

function result(hit, stepsDone, isHdf5) {
  const { before, match, after, source, target, why, batches, matches } = hit;
  const text = el("p.snippet.wrapped", { dir: "auto" }, oneLine(before), el("mark", {}, oneLine(match)), oneLine(after));
  const label = [!target ? `In no row: ${why}` : !isHdf5 && `Row ${count(target.row)}`, source,
    matches > 1 && `one of ${count(matches)} matches`, !hit.is_certain && "may be another text"];
  return el("li", {},
    el("a.entry", target ? linkTo(target) : {}, el("small", {}, oneLine(label.filter(Boolean).join(" · "))), text),
    otherRows(hit), batches && (target || batches.length > 0) && stepLinks(batches, stepsDone, 10));
}

export async function searchPage(main, signal, { about, version }) {
  // A run's results say which steps have been taken, so they are not kept.
  const key = about.kind !== "run" && `${version} ${location.hash}`;
  if (key && lastSearch.key === key && lastSearch.isIdle) {
    main.replaceChildren(lastSearch.card);
    lastSearch.signal = signal;
    lastSearch.clicked?.closest("a")?.focus({ preventScroll: true });
    lastSearch.clicked?.scrollIntoView({ block: "center" });
    return;
  }
  const text = state().text ?? "";
  const thisSearch = { key, signal };
  lastSearch = thisSearch;
  const [list, status, notes, noted] = [el("ol.entries"), el("small", { role: "status" }), el("div.notes"), new Set()];
  const more = el("button", { hidden: true }, "Find more");
  let [from, end] = [0, 1];
  const soFar = () => `${list.childElementCount ? plural(list.childElementCount, "result") : "nothing"} in the first ${Math.ceil((100 * from) / end)}%`;
  const search = async () => {
    const before = list.childElementCount;
    thisSearch.isIdle = false;
    while (from < end && list.childElementCount < before + RESULTS_PER_PAGE) {
      status.textContent = from ? `Searching… ${soFar()}` : "Searching…";
      const found = await ask("search", { text, from, listed: list.childElementCount - before, file: null }, thisSearch.signal);
      list.append(...found.hits.map((hit) => result(hit, found.steps_done, about.kind === "hdf5")));
      [from, end] = [found.next, found.of];
      if (from >= end && !list.childElementCount && about.kind === "hdf5") found.notes.push(ROWS_MAY_BE_CUT);
      const unseen = found.notes.filter((note) => !noted.has(note) && noted.add(note));
      notes.append(...unseen.map((note) => (isGap(note) ? warning(note) : el("p.prose.muted", {}, oneLine(note)))));
    }
    const total = list.childElementCount ? plural(list.childElementCount, "result") : "Nothing found";
    status.textContent = from < end ? soFar() : total + ([...noted].some(isGap) ? " in what could be read" : "");
    // The button keeps the focus until it goes, and then the new results have it.
    if (from >= end && document.activeElement === more) {
      const { firstChild: entry } = list.children[before] ?? list.lastChild;
      if (!entry.href) entry.tabIndex = -1;
      entry.focus();
    }
    more.hidden = from >= end;
    thisSearch.isIdle = true;
  };
  more.onclick = () => thisSearch.isIdle && search().catch((error) => {
    status.textContent = error.message;
    thisSearch.isIdle = error.name !== "AbortError";
  });
  list.onclick = (event) => (thisSearch.clicked = event.target);
  thisSearch.card = card([el("bdi", {}, `“${oneLine(text)}”`), status], notes, list, more);
  main.replaceChildren(thisSearch.card);
  await search();
}
