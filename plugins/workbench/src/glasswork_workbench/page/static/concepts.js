// One line for each concept: the model's estimate over the training histograms, and its controls.

import { button, h, number, percent, show, svg } from "./dom.js";

const MOST_BUTTONS = 4;

export function legend(groups) {
  const item = (kind, text) => h("span", {}, h("i", { class: kind }), text);
  return [
    h("span", {}, item("pin", "Model"), item("pin own", "Your correction")),
    groups.length > 0 &&
      h("span", {}, "Training cases:", groups.map(({ name, colour }) => item(`swatch ${colour}`, name))),
  ];
}

// Each class is scaled to the same area, on a square-root axis that keeps its tail visible.
function bars(groups, column, place) {
  const heights = groups.map(({ counts }) => {
    const total = counts[column].reduce((a, b) => a + b) || 1;
    return counts[column].map((count) => Math.sqrt(count / total));
  });
  const tallest = Math.max(...heights.flat()) || 1;
  return heights.map((own, g) => {
    const steps = own.map((height, i) => `V${40 - (38 * height) / tallest}H${place(i + 1)}`);
    return svg("path", { class: groups[g].colour, d: `M${place(0)} 40${steps.join("")}V40` });
  });
}

// The histograms in words: the training cases in the bin at `share` of the axis.
function similar(groups, column, share) {
  const count = ({ counts }) => {
    const bins = counts[column];
    return bins[share === 1 ? bins.length - 1 : Math.floor(share * bins.length)] ?? 0;
  };
  const parts = groups.map((group) => `${group.name} ${count(group)}`);
  return parts.length ? `Training cases with about this estimate: ${parts.join(", ")}.` : "";
}

// `correct(code)` is called with a probability, a level's position, a typed number or null.
// `locate(drawer, column, what)` fills the drawer with the source of a column.
export function conceptLine(concept, k, opened, { correct, locate }) {
  const { name, kind, levels, start } = concept;
  const continuous = kind === "continuous";
  const said = opened.values.slice(start, start + (kind === "categorical" ? levels.length : 1));
  const likeliest = said.indexOf(Math.max(...said));
  const edges = opened.edges[start] ?? [0, 1];
  const low = continuous ? Math.min(edges[0], said[0]) : 0;
  const high = continuous ? Math.max(edges.at(-1), said[0]) : 1;
  const along = (value) => 100 * Math.min(Math.max((value - low) / (high - low), 0), 1);
  const spell = continuous ? number : (share) => `${Math.round(100 * share)}%`;
  const step = continuous ? 10 ** Math.floor(Math.log10((high - low) / 20)) : 0.01;
  let column = null;

  const estimate = h("p", { class: "estimate", id: `estimate-${k}` });
  const described = { "aria-describedby": estimate.id };
  const chart = svg("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none", "aria-hidden": "true" });
  const [pin, own] = ["pin", "pin own"].map((style) => h("i", { class: style }));
  const caption = h("span");
  const slider =
    kind !== "categorical" &&
    h("input", {
      type: "range",
      min: Number((Math.round(low / step) * step).toPrecision(12)),
      max: Number((Math.round(high / step) * step).toPrecision(12)),
      step: Number(step.toPrecision(1)),
      "aria-label": continuous ? `${name}, slider` : `Probability that ${name} is ${levels[1]}`,
      oninput: () => correct(slider.valueAsNumber),
    });

  const spoken = h("span", { class: "unseen" });
  const plot = h("div", { class: "plot" }, chart, pin, own, spoken, slider);

  const radios = (levels.length > MOST_BUTTONS ? [] : levels).map((_, i) =>
    h("input", { type: "radio", name: `concept-${k}`, class: "unseen", onchange: () => correct(i) }),
  );
  const named = { "aria-label": name, ...described };
  const typed = () => correct(control.value.trim() || null);
  const chosen = () => correct(control.value ? Number(control.value) : null);
  const options = () => levels.map((level, i) => h("option", { value: i }, `${level} (${percent(said[i])})`));
  const control = continuous
    ? h("input", { type: "text", inputmode: "decimal", autocomplete: "off", placeholder: "Enter a value", onchange: typed, ...named })
    : radios.length
      ? h("div", { class: "choice", role: "radiogroup", ...named }, radios.map((radio, i) => h("label", {}, radio, levels[i])))
      : h("select", { onchange: chosen, ...named }, h("option", { value: "" }, "Choose a level"), options());

  const focus = () => (radios.find((radio) => radio.checked) ?? radios[0] ?? control).focus();
  const undone = () => {
    focus();
    correct(null);
  };
  const undo = button("Undo", undone, { class: "link", "aria-label": `Undo ${name}` });
  const drawer = h("div", { class: "source", role: "group", "aria-label": `Source of ${name}`, hidden: true });
  const toggle = () => (drawer.hidden ? open() : reveal(false));
  const where = button("Source", toggle, { class: "link", "aria-label": `Source of ${name}`, "aria-expanded": "false" });
  const flag = h("span", { class: "tag next", hidden: true }, "Check next");
  const mark = h("span", { class: "tag own" }, "Corrected");
  const weak = concept.weak && h("span", { class: "tag warn", title: "On held-out cases it did not beat guessing." }, "Unreliable");

  const element = h(
    "li",
    { class: "concept" },
    h("div", {}, h("h3", {}, name), estimate, flag, mark, weak),
    h(
      "div",
      {},
      plot,
      h("p", { class: "axis", "aria-hidden": "true" }, h("span", {}, spell(low)), caption, h("span", {}, spell(high))),
    ),
    h("div", { class: "controls" }, control, h("div", {}, where, undo)),
    drawer,
  );

  function reveal(shown) {
    drawer.hidden = !shown;
    where.setAttribute("aria-expanded", shown);
  }

  function open() {
    reveal(true);
    locate(drawer, column, kind === "categorical" ? `“${levels[column - start]}”` : "this estimate");
  }

  // Shows a correction, or none.
  function set(code = null) {
    const given = code !== null;
    const level = kind === "categorical" ? (code ?? likeliest) : 0;
    const value = kind === "categorical" ? 1 : code;
    if (column !== start + level) {
      column = start + level;
      show(chart, bars(opened.groups, column, (i) => along(edges[i])));
      pin.style.left = `${along(said[level])}%`;
      plot.title = similar(opened.groups, column, (said[level] - edges[0]) / (edges.at(-1) - edges[0]));
      show(spoken, plot.title);
      if (!drawer.hidden) open();
      const about = levels[kind === "binary" ? 1 : level];
      show(caption, !continuous && `probability of ${about}`);
      show(estimate, "Model: ", h("strong", {}, (continuous ? number : percent)(said[level])), !continuous && ` ${about}`);
    }
    element.classList.toggle("corrected", given);
    undo.hidden = mark.hidden = own.hidden = !given;
    if (given) own.style.left = `${along(value)}%`;
    if (slider) {
      slider.value = code ?? said[0];
      slider.setAttribute("aria-valuetext", spell(code ?? said[0]));
    }
    radios.forEach((radio, i) => (radio.checked = code === i));
    if (!radios.length) control.value = code ?? "";
  }

  set();
  return { element, name, flag, set, focus, open };
}
