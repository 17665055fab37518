// Building the page. Text only ever becomes a text node, and is never parsed as markup.

const UNSEEN = /[\u202a-\u202e\u2066-\u2069]/g;

export const find = (selector, within = document) => within.querySelector(selector);

/** Spell out the characters that would change the direction of writing. */
export const visible = (text) => text.replace(UNSEEN, (found) => `\\u${found.charCodeAt(0).toString(16)}`);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean).map((child) => (child instanceof Node ? child : visible(child))));
  return made;
}

/** The service's messages put the names of fields between backticks. `labels` has ours for them. */
export const prose = (message, labels = {}) => message.split(/`([^`]+)`/).map((part, at) => {
  if (at % 2 === 0) return visible(part);
  return Object.hasOwn(labels, part) ? element("b", {}, labels[part]) : element("code", {}, part);
});

export function tell(box, message, labels) {
  box.hidden = !message;
  box.replaceChildren(...prose(message ?? "", labels));
}

/** Run `action`, and show in `box` what went wrong, if anything did. */
export async function reporting(box, action, labels) {
  try {
    await action();
    tell(box, null);
  } catch (error) {
    tell(box, error.message, labels);
  }
}

/** Calls `action` once the calls have paused, as typing does between words. */
export function afterPause(action) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, 200);
  };
}

/** Leaves the page alone if nothing has changed, so that the focus stays where it is. */
export function setChildren(parent, children) {
  const isSame = children.length === parent.children.length
    && children.every((child, at) => child === parent.children[at]);
  if (!isSame) parent.replaceChildren(...children);
}
