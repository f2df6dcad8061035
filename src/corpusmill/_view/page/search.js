// The page of search results. The server searches for a moment, and says where the next request starts.

import { card, el, link, oneLine, plural, state, stepLinks, warning } from "./base.js";
import { ask } from "./server.js";

const RESULTS_PER_PAGE = 30;
const ROWS_MAY_BE_CUT = "A phrase is found across a row's end only if its rest begins the next row. In shuffled or best-fit rows, try a shorter one.";
let lastSearch = {}; // The last search is shown again on coming back from one of its results.

function result({ before, match, after, source, target, why, batches }, stepsDone, isHdf5) {
  const text = el("p.snippet.wrapped", { dir: "auto" }, oneLine(before), el("mark", {}, oneLine(match)), oneLine(after));
  const label = !target ? `In no row: ${why} · ${source}` : isHdf5 ? source : `Row ${target.row} · ${source}`;
  const href = target ? { href: link({ ...target, side: target.side || null, page: "rows", text: null }) } : {};
  return el("li", {}, el("a.entry", href, el("small", {}, oneLine(label)), text), target && batches && stepLinks(batches, stepsDone, 10));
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
  let from = 0;
  const search = async () => {
    const wanted = list.childElementCount + RESULTS_PER_PAGE;
    more.hidden = true;
    thisSearch.isIdle = false;
    for (;;) {
      const found = await ask("search", { text, from, file: null }, thisSearch.signal);
      list.append(...found.hits.map((hit) => result(hit, found.steps_done, about.kind === "hdf5")));
      from = found.next;
      const isDone = from >= found.of;
      if (isDone && !list.childElementCount && about.kind === "hdf5") found.notes.push(ROWS_MAY_BE_CUT);
      notes.append(...found.notes.filter((note) => !noted.has(note) && noted.add(note)).map(warning));
      const hasGaps = [...noted].some((note) => note.startsWith("Not searched"));
      const scope = !isDone ? ` in the first ${Math.ceil((100 * from) / found.of)}%` : hasGaps ? " in what could be read" : "";
      status.textContent = (list.childElementCount ? plural(list.childElementCount, "result") : "Nothing found") + scope;
      more.hidden = isDone || list.childElementCount < wanted;
      thisSearch.isIdle = isDone || !more.hidden;
      if (thisSearch.isIdle) return;
    }
  };
  more.onclick = () => search().catch((error) => (status.textContent = error.message));
  list.onclick = (event) => (thisSearch.clicked = event.target);
  thisSearch.card = card([el("bdi", {}, `“${oneLine(text)}”`), status], notes, list, more);
  main.replaceChildren(thisSearch.card);
  await search();
}
