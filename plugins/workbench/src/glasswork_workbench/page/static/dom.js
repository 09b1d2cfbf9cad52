// Building elements and wording numbers. Strings only ever become text nodes.

export const $ = (id) => document.getElementById(id);

const kept = (children) => children.flat().filter((child) => child || child === 0);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...kept(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const show = (element, ...children) => element.replaceChildren(...kept(children));

export const button = (text, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, text);

export const note = (text) => h("p", { class: "note" }, text);

export const busy = (text) => h("p", { class: "note busy" }, text);

export const announce = (text) => show($("announcer"), text);

export const plural = (count, word) => `${count} ${word}${count === 1 ? "" : "s"}`;

// A model is never certain, so its estimates are not rounded to 0% or 100%.
export function percent(share, digits = 0) {
  const step = 10 ** -digits;
  if (100 * share < step) return `<${step}%`;
  if (100 * share > 100 - step) return `>${100 - step}%`;
  return `${(100 * share).toFixed(digits)}%`;
}

export const number = (value) =>
  String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(3)));
