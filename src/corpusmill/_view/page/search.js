// The page of search results. The server reads a stretch at a time, and says where to go on.

import { ask, card, el, link, oneLine, plural, state } from "./base.js";

const PAGE = 30;
let kept = {}; // the last search, for coming back from one of its results

function result({ before, match, after, source, target }) {
  const text = el("p.snippet", { dir: "auto" }, oneLine(before), el("mark", {}, oneLine(match)), oneLine(after));
  const place = target ? (target.file == null ? `Row ${target.row} · ${source}` : source) : `In no row: cut or left out · ${source}`;
  const href = target ? { href: link({ ...target, side: target.side || null, page: "rows", text: null }) } : {};
  return el("li", {}, el("a.entry", href, el("small", {}, oneLine(place)), text));
}

export async function searchPage(main, signal) {
  if (kept.address === location.hash && kept.isSettled) {
    main.replaceChildren(kept.card);
    kept.signal = signal;
    kept.clicked?.scrollIntoView({ block: "center" });
    return;
  }
  const text = state().text ?? "";
  const own = (kept = { address: location.hash, signal });
  const [list, status] = [el("ol.entries"), el("small", { role: "status" })];
  const more = el("button", { hidden: true }, "Find more");
  let from = 0;
  const search = async () => {
    const wanted = list.childElementCount + PAGE;
    more.hidden = true;
    own.isSettled = false;
    for (;;) {
      const found = await ask("search", { text, from }, own.signal);
      list.append(...found.hits.map(result));
      from = found.next;
      const isDone = from >= found.of;
      const progress = isDone ? "" : ` in the first ${Math.ceil((100 * from) / found.of)}%`;
      status.textContent = (list.childElementCount ? plural(list.childElementCount, "result") : "Nothing found") + progress;
      more.hidden = isDone || list.childElementCount < wanted;
      if ((own.isSettled = isDone || !more.hidden)) return;
    }
  };
  more.onclick = () => search().catch((error) => (status.textContent = error.message));
  list.onclick = (event) => (own.clicked = event.target);
  main.replaceChildren((own.card = card([el("bdi", {}, `“${oneLine(text)}”`), status], list, more)));
  await search();
}
