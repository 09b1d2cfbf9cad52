// The prediction, what to check next, and a concept's source.

import { button, h, note, number, percent } from "./dom.js";

const points = (change) => `${(100 * change).toFixed(1)} points`;

// Gives the elements, and a sentence for screen readers.
export function prediction({ kind, rows }, corrected) {
  const spell = kind === "values" ? number : (share) => percent(share, 1);
  const top = kind === "values" ? rows[0] : rows.reduce((a, b) => (b.now > a.now ? b : a));
  const moved = spell(top.now) !== spell(top.before);
  const change = !corrected
    ? "From the model's own estimates."
    : moved
      ? `${top.now > top.before ? "Up" : "Down"} from ${spell(top.before)} before your corrections.`
      : "Your corrections do not move it.";
  const line = ({ name, now, before, colour }) =>
    h(
      "li",
      {},
      h("span", {}, name),
      h("span", {}, spell(now)),
      kind !== "values" &&
        h("div", { class: `bar ${colour}`, "--share": now }, corrected && h("i", { "--share": before })),
    );
  return {
    spoken: `${top.name}: ${spell(top.now)}. ${change}`,
    elements: [
      h("p", { class: "headline" }, h("span", {}, top.name), h("strong", {}, spell(top.now))),
      note(change),
      rows.length > 1 && h("ul", { class: "classes" }, rows.map(line)),
      kind === "multilabel" && note("Each label has a probability of its own."),
    ],
  };
}

export function ranking(ranked, lines, kind, go) {
  if (!ranked.length) return note("No other concept would move the prediction.");
  const item = ({ concept, change }) =>
    h(
      "li",
      {},
      button(lines[concept].name, () => go(lines[concept]), { class: "link" }),
      h("span", {}, kind === "values" ? number(change) : points(change)),
    );
  return [h("ol", {}, ranked.map(item)), note("How far checking each is expected to move the prediction.")];
}

const tinted = (weight) => ({ class: weight < 0 ? "lowers" : "raises", "--share": Math.min(Math.abs(weight), 1) });

const VIEWS = {
  picture: ({ input, overlay, peak }) =>
    h(
      "div",
      { class: "map" },
      h("img", { src: input, alt: "The input as the model sees it" }),
      h("img", { src: overlay, alt: `Heat map, strongest ${peak}`, class: "overlay" }),
    ),
  cells: ({ cells }) =>
    h(
      "ul",
      { class: "cells" },
      cells.map(({ name, value, weight }) =>
        h(
          "li",
          {},
          h("span", {}, name, " ", h("small", {}, value)),
          h("div", { role: "img", "aria-label": `${weight < 0 ? "lowers" : "raises"} it, strength ${Math.round(100 * Math.abs(weight))}%` }, h("i", tinted(weight))),
        ),
      ),
    ),
  tokens: ({ tokens, weights }) => {
    const strongest = [...tokens.keys()].sort((a, b) => Math.abs(weights[b]) - Math.abs(weights[a]));
    return h(
      "p",
      { class: "tokens" },
      tokens.map((token, i) => h("span", tinted(weights[i]), token)),
      h("small", { class: "unseen" }, `Strongest: ${strongest.slice(0, 5).map((i) => tokens[i]).join(", ")}`),
    );
  },
};

export function source({ parts }) {
  const part = ({ name, method, views, problem }) =>
    h(
      "figure",
      {},
      h("figcaption", {}, name && h("span", {}, name), method && h("small", {}, method)),
      problem ? note(problem) : h("div", { class: "views" }, views.map((view) => VIEWS[view.kind](view))),
    );
  const swatch = (style, text) => h("span", {}, h("i", { class: `swatch ${style}` }), text);
  const toggle =
    parts.some(({ views }) => views?.[0].kind === "picture") &&
    h("label", {}, h("input", { type: "checkbox", checked: true }), "Heat map");
  const key = h("p", { class: "legend" }, h("span", {}, swatch("raises", "Raises it"), swatch("lowers", "Lowers it")), toggle);
  return [parts.some(({ views }) => views) && key, h("div", { class: "parts" }, parts.map(part))];
}
