// The newest items of one of the service's collections, as summaries, and their rows on the page.

import { json } from "./api.js";
import { find, setChildren } from "./dom.js";

const UNSETTLED = ["pending", "queued", "running"];

export const isUnsettled = (item) => UNSETTLED.includes(item.status);

export class Collection {
  items = [];
  #pages = 1;
  #loads = 0;
  #rows = new Map();

  constructor(name, pageSize) {
    Object.assign(this, { name, pageSize, section: find(`#${name}`) });
  }

  async load() {
    const load = ++this.#loads;
    const items = [];
    let next = null;
    for (let at = 0; at < this.#pages && (at === 0 || next); at++) {
      const query = `limit=${this.pageSize}${next ? `&cursor=${next}` : ""}`;
      const page = await json(`summaries/${this.name}?${query}`);
      items.push(...page.items);
      next = page.next;
    }
    if (load !== this.#loads) return; // A later load knows more.
    this.items = items;
    find(".older", this.section).hidden = !next;
  }

  loadOlder() {
    this.#pages++;
    return this.load();
  }

  /** Fetch the unsettled items again. True if one has settled, or is gone. */
  async follow() {
    let hasSettled = false;
    for (const item of this.items.filter(isUnsettled)) {
      try {
        Object.assign(item, await json(`${this.name}/${item.id}`));
        hasSettled ||= !isUnsettled(item);
      } catch (error) {
        if (error.status !== 404) throw error;
        return true;
      }
    }
    return hasSettled;
  }

  /** A row is rebuilt only when `state(item)` changes. Returns each item with its row. */
  show(state, build) {
    const rows = new Map();
    const shown = this.items.map((item) => {
      const key = JSON.stringify([item.id, state(item)]);
      rows.set(key, this.#rows.get(key) ?? build(item));
      return [item, rows.get(key)];
    });
    this.#rows = rows;
    setChildren(find("ul", this.section), [...rows.values()]);
    return shown;
  }
}
