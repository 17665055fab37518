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

/** The service's messages put the names of fields between backticks. */
export const prose = (message) =>
  message.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", {}, part) : visible(part)));

export function tell(box, message) {
  box.hidden = !message;
  box.replaceChildren(...prose(message ?? ""));
}

/** Run `action`, and show in `box` what went wrong, if anything did. */
export async function reporting(box, action) {
  try {
    await action();
    tell(box, null);
  } catch (error) {
    tell(box, error.message);
  }
}

/** Leaves the page alone if nothing has changed, so that the focus stays where it is. */
export function setChildren(parent, children) {
  const isSame = children.length === parent.children.length
    && children.every((child, at) => child === parent.children[at]);
  if (!isSame) parent.replaceChildren(...children);
}
