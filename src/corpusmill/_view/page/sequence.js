// One sequence, twice: as text to read, and as inputs and labels in columns.

import { count, el, oneLine, plural, visible } from "./base.js";

// Both panes are drawn as they scroll into view, so a long row shows as soon as a short one.
const BLOCK = 100; // columns
const AT_ONCE = 400; // words
const WORD_HEIGHT = 1.2; // pixels, about: what the words not yet drawn add to the scroll bar

export const within = (stretches, at) => stretches.findIndex((s) => s.start <= at && at < s.stop);

function node(tag, className, text) {
  const element = document.createElement(tag);
  element.className = className;
  if (text) element.textContent = text;
  return element;
}

function watch(root, elements, onView) {
  const onChange = (changes) => changes.forEach((change) => change.isIntersecting && onView(change.target));
  const watcher = new IntersectionObserver(onChange, { root, rootMargin: "100px" });
  for (const element of elements) watcher.observe(element);
  return watcher;
}

export class SequenceView {
  constructor(sequence, side, showsSpaces) {
    Object.assign(this, { s: sequence, side, showsSpaces, words: [], cells: [], drawn: 0, reach: null });
    this.special = new Set(sequence.special);
    this.starts = new Map(sequence.pieces.map((piece) => [piece.start, piece]));
    this.isImage = new Uint8Array(sequence.ids.length);
    for (const image of sequence.images) this.isImage.fill(1, image.start, image.stop);
    this.text = el("div.pane.text");
    this.columns = el("div.pane.columns");
    const targets = sequence.loss.filter(Boolean).length;
    const unread = sequence.attention.filter((on) => !on).length;
    const facts = `${plural(sequence.pieces.length, "document")} · ${count(targets)} trained on · ${count(unread)} not attended`;
    this.root = el("section.card.sequence", {},
      el("h2", {}, sequence.title || "Text", el("small", {}, facts)), this.text,
      el("h2", {}, "Tokens", el("small", {}, `input and its id, over ${sequence.is_shifted ? "the next token's label" : "label"} and its id`)),
      this.columns);
    this.root.dataset.side = side;
    this.blocks = Array.from({ length: Math.ceil(sequence.ids.length / BLOCK) }, () => node("div", "block"));
    this.columns.append(...this.blocks);
    watch(this.columns, this.blocks, (block) => this.fill(this.blocks.indexOf(block)));
    this.text.append((this.rest = node("div", "rest")));
    const watcher = watch(this.text, [this.rest], () => {
      this.drawUpTo(this.drawn + AT_ONCE);
      watcher.unobserve(this.rest); // and again, in case it is still in view
      watcher.observe(this.rest);
    });
    this.fill(0);
    this.drawUpTo(AT_ONCE);
  }

  labelText(at) {
    const { s } = this;
    return s.labels[at] < 0 ? null : (s.label_texts[at] ?? s.texts[at]);
  }

  isPadding(at) {
    return !this.s.attention[at] && within(this.s.pieces, at) < 0;
  }

  isMasked(at) {
    return !this.s.is_causal && this.s.loss[at] > 0 && this.s.labels[at] !== this.s.ids[at];
  }

  /** Whether the model is trained to predict the token that stands here. */
  isPredicted(at) {
    const { s } = this;
    return s.is_shifted ? at > 0 && s.loss[at - 1] !== 0 && s.labels[at - 1] === s.ids[at] : s.loss[at] !== 0;
  }

  drawUpTo(stop) {
    while (this.drawn < Math.min(stop, this.s.ids.length)) {
      this.addWord(this.drawn);
      if (this.reach) this.markReach(this.drawn);
      this.drawn++;
    }
    const left = this.s.ids.length - this.drawn;
    this.rest.hidden = !left;
    this.rest.style.height = `${Math.max(0, this.s.pieces.at(-1).stop - this.drawn) * WORD_HEIGHT + 1}px`;
  }

  fill(number) {
    const [block, first] = [this.blocks[number], number * BLOCK];
    if (block.firstChild) return;
    if (first) block.append(node("div", "source", `from index ${count(first)}`));
    for (let at = first; at < Math.min(first + BLOCK, this.s.ids.length); at++) {
      block.append((this.cells[at] = this.cell(at)));
      if (this.reach) this.markReach(at);
    }
  }

  shown(text) {
    if (text === null) return "–";
    if (text === "") return "⋯"; // the rest of the character before
    return this.showsSpaces ? oneLine(text).replaceAll(" ", "·") : oneLine(text).trim() || "·";
  }

  cell(at) {
    const { s } = this;
    let kind = s.attention[at] ? "cell" : "cell off";
    if (s.loss[at]) kind += " loss";
    if (this.isMasked(at)) kind += " masked";
    if (this.isImage[at]) kind += " image";
    if (at && this.starts.has(at)) kind += " opens";
    const cell = node("span", kind);
    const label = this.shown(this.labelText(at)) + (Math.abs(s.loss[at]) > 1 ? ` ×${s.loss[at]}` : "");
    cell.append(
      node("b", "input", this.isImage[at] ? "image" : this.shown(s.texts[at])), node("i", "input-id", String(s.ids[at])),
      node("b", "label", label), node("i", "label-id", String(s.labels[at])));
    cell.dataset.at = at;
    return cell;
  }

  addWord(at) {
    const { s } = this;
    const piece = this.starts.get(at);
    const isPadding = this.isPadding(at);
    if (piece) this.rest.before(el("div.source", {}, el("bdi", {}, visible(piece.name))));
    if (piece || !this.line || (this.lineSize > BLOCK && /\n$/.test(s.texts[at - 1]))) {
      this.rest.before((this.line = node("p", "line")));
      this.lineSize = 0;
    }
    this.lineSize++;
    const image = this.isImage[at] && s.images[within(s.images, at)];
    const before = this.words[at - 1];
    if (isPadding && before?.classList.contains("padding")) {
      this.words[at] = before;
    } else if (image ? at > image.start : !isPadding && !s.texts[at] && !piece && before) {
      this.words[at] = before;
      if (!image && this.isPredicted(at)) before.classList.add("loss");
    } else {
      this.words[at] = isPadding ? this.padding(at) : image ? this.picture(image) : this.word(at);
      this.words[at].dataset.at = at;
      this.line.append(this.words[at]);
    }
    // In a shifted row the last label is no input.
    if (s.is_shifted && s.loss[at] && (s.labels[at] !== s.ids[at + 1] || this.isPadding(at + 1))) {
      const last = node("span", "word loss ghost", oneLine(this.labelText(at) ?? ""));
      last.dataset.at = at;
      this.line.append(last);
    }
  }

  padding(at) {
    const { s } = this;
    const stop = s.pieces.find((piece) => piece.start > at)?.start ?? s.ids.length;
    return node("span", "word chip padding off", `padding × ${count(stop - at)}`);
  }

  picture(image) {
    const kind = this.s.attention[image.start] ? "word chip image" : "word chip image off";
    return node("span", kind, `${oneLine(image.name)} × ${count(image.stop - image.start)}`);
  }

  word(at) {
    const { s } = this;
    let kind = at % 2 ? "word odd" : "word";
    if (this.isPredicted(at)) kind += " loss";
    if (!s.attention[at]) kind += " off";
    if (this.isMasked(at)) kind += " masked";
    if (this.special.has(s.ids[at])) kind += " special";
    let text = visible(s.texts[at]);
    if (!text.trim() && this.showsSpaces) {
      kind += " blank";
      text = text.replaceAll(" ", "·");
    }
    return node("span", kind, text.replaceAll("\n", "↵\n").replaceAll("\t", "→\t"));
  }

  /** The positions that one may attend to, as a first and one past the last. */
  reachOf(at) {
    const { s } = this;
    const piece = s.pieces[within(s.pieces, at)];
    if (!piece) return [at, at];
    let [start, stop] = s.keeps_apart ? [piece.start, piece.stop] : [0, s.ids.length];
    if (s.is_causal) stop = at + 1;
    return s.window ? [Math.max(start, at - s.window), Math.min(stop, at + s.window + 1)] : [start, stop];
  }

  markReach(at) {
    const isSeen = Boolean(this.reach) && this.reach[0] <= at && at < this.reach[1] && this.s.attention[at] !== 0;
    this.cells[at]?.classList.toggle("seen", isSeen);
    if (this.words[at] !== this.words[at - 1]) this.words[at]?.classList.toggle("seen", isSeen);
  }

  select(at) {
    this.reach = at === null ? null : this.reachOf(at);
    this.root.classList.toggle("selecting", at !== null);
    for (let i = 0; i < this.s.ids.length; i++) this.markReach(i);
    this.mark("selected", at);
  }

  mark(name, at) {
    for (const element of this[name] ?? []) element.classList.remove(name);
    if (at !== null) {
      this.drawUpTo(at + BLOCK);
      this.fill(Math.floor(at / BLOCK));
    }
    this[name] = at === null ? [] : [this.words[at], this.cells[at]];
    for (const element of this[name]) element.classList.add(name);
  }

  /** Scrolls the panes, and not the page. */
  reveal(at, but = null) {
    for (const [pane, element] of [[this.text, this.words[at]], [this.columns, this.cells[at]]]) {
      const [inner, outer] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
      if (pane !== but && (inner.top < outer.top || inner.bottom > outer.bottom)) {
        pane.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
      }
    }
  }
}
