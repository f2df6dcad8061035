// A document and the near-duplicates that are dropped for it, with the words marked in which each differs.

import { card, count, el, go, plural, state, visible } from "./base.js";
import { documentEntry, heading } from "./documents.js";
import { ask } from "./server.js";

const COPIES_SHOWN = 5;
const TAGS = { same: "span", added: "ins", removed: "del", gap: "span.gap" };

export async function clusterCard(about, choices, signal) {
  const { clusters, cluster, size, first, copy, copies } = await ask("cluster", { ...choices, cluster: state().cluster, copy: state().copy }, signal);
  if (!clusters) return Object.assign(card("Near-duplicates", el("p.muted", {}, "There are none among the documents that the other choices leave.")), { id: "clusters" });
  const fate = ({ is_kept }) => (is_kept ? "kept" : "dropped");
  const marked = (each) => {
    const stretches = each.differences.map(([kind, text]) => el(TAGS[kind], {}, kind === "gap" ? `… ${text} …` : visible(text)));
    return el("li.entry", {}, heading(each, `Copy, ${fate(each)}`), stretches.length ? el("p.prose", { dir: "auto" }, stretches) : el("p.prose.muted", {}, "Every token is the same."));
  };
  const button = (id, title, changes, isPossible) => el("button", { id, disabled: !isPossible, onclick: () => go(changes) }, title);
  const box = el("input", { type: "number", id: "cluster", min: 1, max: clusters, value: cluster, onchange: () => go({ cluster: box.value, copy: null }) });
  const role = !about.choices.near_duplicates ? `First, ${fate(first)}` : first.is_kept ? "The one that stays" : "Dropped with all its copies, as least like the sample";
  const section = card(
    [`Near-duplicates: ${plural(size, "document")}`, el("div.group", {},
      button("larger", "Larger", { cluster: cluster - 1, copy: null }, cluster > 1), button("smaller", "Smaller", { cluster: cluster + 1, copy: null }, cluster < clusters),
      el("label", {}, el("small", {}, "Cluster"), box), el("small", {}, `of ${count(clusters)}`))],
    el("ol.entries", {}, documentEntry(first, signal, role), copies.map(marked)),
    size - 1 > COPIES_SHOWN && el("div.group", {},
      button("earlier", "Earlier", { copy: Math.max(0, copy - COPIES_SHOWN) }, copy > 0), button("later", "Later", { copy: copy + COPIES_SHOWN }, copy + copies.length < size - 1),
      el("small", {}, `copies ${count(copy + 1)} to ${count(copy + copies.length)} of ${count(size - 1)}`)));
  section.id = "clusters";
  return section;
}
