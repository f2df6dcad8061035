// Draws one sequence in two panes. One has running text, with a "word" for each token. The other has
// columns, with a "cell" for each token's input and label. `at` is always an index in the sequence.

import { count, el, oneLine, plural, visible } from "./base.js";

// Both panes are drawn as they scroll into view, so a long row shows as soon as a short one.
const CELLS_PER_BLOCK = 100;
const WORDS_PER_DRAW = 400;
const WORDS_PER_LINE = 100; // After this many, the next line break starts a new element.
const WORD_HEIGHT = 1.2; // A word that is not drawn yet adds this many pixels to the scroll height.

/** Returns which of the pieces, fields or images holds the index, or -1. */
export const indexOfRange = (ranges, at) => ranges.findIndex((range) => range.start <= at && at < range.stop);

/** Builds an element more quickly than `el`, for the thousands that a row has. */
function node(tag, className, text) {
  const element = document.createElement(tag);
  element.className = className;
  if (text) element.textContent = text;
  return element;
}

/** Calls `onView` with each of the elements when it is about to scroll into view. */
function watch(root, elements, onView) {
  const onChange = (changes) => changes.forEach((change) => change.isIntersecting && onView(change.target));
  const watcher = new IntersectionObserver(onChange, { root, rootMargin: "100px" });
  for (const element of elements) watcher.observe(element);
  return watcher;
}

export class SequenceView {
  constructor(sequence, side, showsSpaces) {
    Object.assign(this, { sequence, side, showsSpaces, words: [], ghosts: [], cells: [], drawn: 0, attended: null });
    this.special = new Set(sequence.special);
    this.pieceStartingAt = new Map(sequence.pieces.map((piece) => [piece.start, piece]));
    this.isImage = new Uint8Array(sequence.ids.length);
    for (const image of sequence.images) this.isImage.fill(1, image.start, image.stop);
    this.text = el("div.pane.text");
    this.columns = el("div.pane.columns");
    const targets = sequence.loss.filter(Boolean).length;
    const unattended = sequence.attention.filter((on) => !on).length;
    const facts = `${plural(sequence.pieces.length, "document")} · ${count(targets)} trained on · ${count(unattended)} not attended`;
    const note = sequence.note && el("small.draws", {}, sequence.note);
    this.root = el("section.card.sequence", {},
      el("h2", {}, sequence.title || "Text", note, el("small", {}, facts)), this.text,
      el("h2", {}, "Tokens", el("small", {}, `input and its id, over ${sequence.is_shifted ? "the next token's label" : "label"} and its id`)),
      this.columns);
    this.root.dataset.side = side;
    this.blocks = Array.from({ length: Math.ceil(sequence.ids.length / CELLS_PER_BLOCK) }, () => node("div", "block"));
    this.columns.append(...this.blocks);
    watch(this.columns, this.blocks, (block) => this.drawBlock(this.blocks.indexOf(block)));
    this.text.append((this.undrawn = node("div", "rest")));
    const watcher = watch(this.text, [this.undrawn], () => {
      this.drawUpTo(this.drawn + WORDS_PER_DRAW);
      watcher.unobserve(this.undrawn); // Observing it anew fires again if it is still in view.
      watcher.observe(this.undrawn);
    });
    this.drawBlock(0);
    this.drawUpTo(WORDS_PER_DRAW);
  }

  labelText(at) {
    const { sequence } = this;
    return sequence.labels[at] < 0 ? null : (sequence.label_texts[at] ?? sequence.texts[at]);
  }

  isPadding(at) {
    return !this.sequence.attention[at] && indexOfRange(this.sequence.pieces, at) < 0;
  }

  isMasked(at) {
    return !this.sequence.is_causal && this.sequence.loss[at] > 0 && this.sequence.labels[at] !== this.sequence.ids[at];
  }

  /** Tells whether the model is trained to predict the token that stands here. */
  isPredicted(at) {
    const { sequence } = this;
    if (!sequence.is_shifted) return sequence.loss[at] !== 0;
    return at > 0 && sequence.loss[at - 1] !== 0 && sequence.labels[at - 1] === sequence.ids[at];
  }

  drawUpTo(stop) {
    while (this.drawn < Math.min(stop, this.sequence.ids.length)) {
      this.addWord(this.drawn);
      if (this.attended) this.markAttended(this.drawn);
      this.drawn++;
    }
    const left = this.sequence.ids.length - this.drawn;
    this.undrawn.hidden = !left;
    this.undrawn.style.height = `${Math.max(0, this.sequence.pieces.at(-1).stop - this.drawn) * WORD_HEIGHT + 1}px`;
  }

  /** Draws the cells of a block, unless they are there. */
  drawBlock(number) {
    const [block, first] = [this.blocks[number], number * CELLS_PER_BLOCK];
    if (block.firstChild) return;
    if (first) block.append(node("div", "source", `from index ${count(first)}`));
    for (let at = first; at < Math.min(first + CELLS_PER_BLOCK, this.sequence.ids.length); at++) {
      block.append((this.cells[at] = this.cell(at)));
      if (this.attended) this.markAttended(at);
    }
  }

  cellText(text) {
    if (text === null) return "–";
    if (text === "") return "⋯"; // The token continues the character before it.
    return this.showsSpaces ? oneLine(text).replaceAll(" ", "·") : oneLine(text).trim() || "·";
  }

  cell(at) {
    const { sequence } = this;
    let classes = sequence.attention[at] ? "cell" : "cell off";
    if (sequence.loss[at]) classes += " loss";
    if (this.isMasked(at)) classes += " masked";
    if (this.isImage[at]) classes += " image";
    if (at && this.pieceStartingAt.has(at)) classes += " opens";
    const cell = node("span", classes);
    const label = this.cellText(this.labelText(at)) + (Math.abs(sequence.loss[at]) > 1 ? ` ×${sequence.loss[at]}` : "");
    cell.append(
      node("b", "input", this.isImage[at] ? "image" : this.cellText(sequence.texts[at])), node("i", "input-id", String(sequence.ids[at])),
      node("b", "label", label), node("i", "label-id", String(sequence.labels[at])));
    cell.dataset.at = at;
    return cell;
  }

  /** Draws a token as text. A run of padding, an image, or the tokens of one character share a word. */
  addWord(at) {
    const { sequence } = this;
    const piece = this.pieceStartingAt.get(at);
    const isPadding = this.isPadding(at);
    if (piece) this.undrawn.before(this.heading(piece));
    if (piece || !this.line || (this.lineSize > WORDS_PER_LINE && /\n$/.test(sequence.texts[at - 1]))) {
      this.undrawn.before((this.line = node("p", "line")));
      this.lineSize = 0;
    }
    this.lineSize++;
    const image = this.isImage[at] && sequence.images[indexOfRange(sequence.images, at)];
    const before = this.words[at - 1];
    const continuesWord = image ? at > image.start : !isPadding && !sequence.texts[at] && !piece && before;
    if (isPadding && before?.classList.contains("padding")) {
      this.words[at] = before;
    } else if (continuesWord) {
      this.words[at] = before;
      if (!image && this.isPredicted(at)) before.classList.add("loss");
    } else {
      this.words[at] = isPadding ? this.padding(at) : image ? this.picture(image) : this.word(at);
      this.words[at].dataset.at = at;
      this.line.append(this.words[at]);
    }
    // In a shifted row the last label is not among the inputs, so it gets a word of its own.
    if (sequence.is_shifted && sequence.loss[at] && (sequence.labels[at] !== sequence.ids[at + 1] || this.isPadding(at + 1))) {
      const last = node("span", "word loss ghost", oneLine(this.labelText(at) ?? ""));
      last.dataset.at = at;
      this.line.append((this.ghosts[at] = last));
    }
  }

  heading(piece) {
    const loss = this.sequence.piece_losses[this.sequence.pieces.indexOf(piece)];
    const measured = loss != null && `${this.sequence.title ? "the pair's loss" : "loss"} ${loss.toFixed(3)} after this step`;
    return el("div.source", {}, el("bdi", {}, visible(piece.name)), measured && el("strong", {}, measured));
  }

  padding(at) {
    const { sequence } = this;
    const stop = sequence.pieces.find((piece) => piece.start > at)?.start ?? sequence.ids.length;
    return node("span", "word chip padding off", `padding × ${count(stop - at)}`);
  }

  picture(image) {
    const classes = this.sequence.attention[image.start] ? "word chip image" : "word chip image off";
    return node("span", classes, `${oneLine(image.name)} × ${count(image.stop - image.start)}`);
  }

  word(at) {
    const { sequence } = this;
    let classes = at % 2 ? "word odd" : "word";
    if (this.isPredicted(at)) classes += " loss";
    if (!sequence.attention[at]) classes += " off";
    if (this.isMasked(at)) classes += " masked";
    if (this.special.has(sequence.ids[at])) classes += " special";
    let text = visible(sequence.texts[at]);
    if (!text.trim() && this.showsSpaces) {
      classes += " blank";
      text = text.replaceAll(" ", "·");
    }
    return node("span", classes, text.replaceAll("\n", "↵\n").replaceAll("\t", "→\t"));
  }

  /** Returns the start and the stop of the indices that a token may attend to. */
  attentionRange(at) {
    const { sequence } = this;
    const piece = sequence.pieces[indexOfRange(sequence.pieces, at)];
    if (!piece) return [at, at];
    let [start, stop] = sequence.keeps_apart ? [piece.start, piece.stop] : [0, sequence.ids.length];
    if (sequence.is_causal) stop = at + 1;
    return sequence.window ? [Math.max(start, at - sequence.window), Math.min(stop, at + sequence.window + 1)] : [start, stop];
  }

  markAttended(at) {
    const isSeen = Boolean(this.attended) && this.attended[0] <= at && at < this.attended[1] && this.sequence.attention[at] !== 0;
    this.cells[at]?.classList.toggle("seen", isSeen);
    if (this.words[at] !== this.words[at - 1]) this.words[at]?.classList.toggle("seen", isSeen);
  }

  /** Dims all that a token cannot attend to. With `until`, it marks the phrase that was found instead. */
  select(at, until = null) {
    this.attended = at === null || until !== null ? null : this.attentionRange(at);
    this.root.classList.toggle("selecting", Boolean(this.attended));
    for (let i = 0; i < this.sequence.ids.length; i++) this.markAttended(i);
    this.mark("selected", at);
    this.mark("found", until === null ? null : at, until);
  }

  /**
   * Moves the class `name`, which is "hovered", "selected" or "found", to these tokens. Null removes it.
   * An index such as 7.5 stands for the label of 7, where that is not the next input.
   */
  mark(name, at, until = at) {
    for (const element of this[name] ?? []) element.classList.remove(name);
    this[name] = [];
    for (let i = at; at !== null && i <= until; i += 0.5) {
      const input = Math.floor(i);
      this.drawUpTo(input + CELLS_PER_BLOCK);
      this.drawBlock(Math.floor(input / CELLS_PER_BLOCK));
      if (i === input) this[name].push(this.words[i], this.cells[i]);
      else if (this.ghosts[input] || i === at) this[name].push(...[this.ghosts[input], this.cells[input].querySelector(".label")].filter(Boolean));
    }
    for (const element of this[name]) element.classList.add(name);
  }

  /** Scrolls the token into view in each pane but `except`, without scrolling the page. */
  reveal(at, except = null) {
    for (const [pane, element] of [[this.text, this.words[at]], [this.columns, this.cells[at]]]) {
      const [inner, outer] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
      if (pane !== except && (inner.top < outer.top || inner.bottom > outer.bottom)) {
        pane.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
      }
    }
  }
}
