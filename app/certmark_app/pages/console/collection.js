// One list on the page: the newest rows that match its query, as summaries.

import { json } from "./api.js";
import { find, setChildren } from "./dom.js";

const PAGE_SIZE = 15;

export class Collection {
  items = [];
  /** Another list. Each loads in its own time, so a row that it still shows is left out of this one. */
  sibling = null;
  #source = null;
  #pages = 1;
  #turn = null;
  #rows = new Map();

  constructor(section) {
    this.section = section;
    this.state = find(".state", section);
    this.older = find(".older", section);
  }

  /** `row` builds an item's row, and `empty` is said when there is none. */
  aim(source) {
    this.#source = source;
    this.#pages = 1;
    this.#turn = null;
    this.#show([], false, "Loading…");
  }

  async load() {
    const [turn, { name, query, empty }] = [(this.#turn = Symbol()), this.#source];
    const items = [];
    let cursor = null;
    try {
      for (let at = 0; at < this.#pages && (at === 0 || cursor); at++) {
        const page = await json(`summaries/${name}?${new URLSearchParams({ ...query, limit: PAGE_SIZE, ...(cursor && { cursor }) })}`);
        items.push(...page.items);
        cursor = page.next;
      }
    } catch (error) {
      if (turn === this.#turn) this.state.textContent = `This list could not be ${this.items.length ? "updated" : "loaded"}.`;
      throw error;
    }
    const own = items.filter(({ id }) => !this.sibling?.items.some((other) => other.id === id));
    if (turn === this.#turn) this.#show(own, Boolean(cursor), items.length ? "" : empty);
  }

  loadOlder() {
    this.#pages++;
    return this.load();
  }

  /** A row is rebuilt only when more than its progress has changed, so the focus stays in it. */
  #show(items, hasMore, state) {
    const rows = new Map();
    for (const item of items) {
      const { progress, stage, ...rest } = item;
      const key = JSON.stringify(rest);
      const row = this.#rows.get(key) ?? this.#source.row(item);
      if (find("progress", row)) {
        find("progress", row).value = progress;
        find(".progress small", row).textContent = `${Math.floor(100 * progress)}% ${stage ?? ""}`;
      }
      rows.set(key, row);
    }
    Object.assign(this, { items });
    this.#rows = rows;
    setChildren(find("ul", this.section), [...rows.values()]);
    this.older.hidden = !hasMore;
    this.state.textContent = state;
  }
}
