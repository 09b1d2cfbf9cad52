// The fields in which a case is entered. Each editor has an `element`, `get()` and `set(views)`.

import { button, h, note, plural, show } from "./dom.js";

const TITLES = { table: "Values", image: "Image", text: "Text", array: "Array" };
const key = (text) => text.trim().toLowerCase();

const encoded = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, data: reader.result.split(",")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

function files(input, title, { limits, changed, failed }) {
  let chosen = [];
  const noun = input.kind === "image" ? "image" : ".npy file";
  const list = h("ul", { class: "files" });
  const picker = h("input", {
    type: "file",
    class: "unseen",
    multiple: input.several,
    accept: input.kind === "image" ? "image/*,.tif,.tiff" : ".npy",
    onchange: () => add([...picker.files]),
  });
  const zone = h(
    "label",
    {
      class: "drop",
      ondragover: () => zone.classList.add("over"),
      ondragleave: () => zone.classList.remove("over"),
      ondrop: (event) => add([...event.dataTransfer.files]),
    },
    picker,
    h("span", { class: "unseen" }, `${title}: `),
    h("strong", {}, input.several ? `Add ${noun}s` : `Choose one ${noun}`),
    input.several ? " or drop them here" : " or drop it here",
  );

  async function add(added) {
    picker.value = "";
    zone.classList.remove("over");
    const kept = input.several ? chosen : [];
    const sizes = [...added.map((file) => file.size), ...kept.map((file) => 0.75 * file.data.length)];
    const most = input.several ? limits.views : 1;
    if (!added.length) return;
    if (sizes.length > most) return failed(`${title} takes at most ${plural(most, "file")}.`);
    if (sizes.reduce((a, b) => a + b) > limits.bytes) {
      return failed(`The files of a case may have ${limits.bytes / 1e6} MB in all.`);
    }
    try {
      const read = await Promise.all(added.map(encoded));
      set([...(input.several ? chosen : []), ...read]);
      changed();
    } catch (error) {
      failed(error.message);
    }
  }

  function tile(file) {
    const remove = () => {
      set(chosen.filter((other) => other !== file));
      picker.focus();
      changed();
    };
    const src = `data:image/png;base64,${file.data}`; // Browsers tell the format from the bytes.
    const onerror = (event) => event.target.remove();
    return h(
      "li",
      {},
      h("div", {}, input.kind === "image" && h("img", { src, alt: "", onerror })),
      h("span", { title: file.name }, file.name),
      button("×", remove, { "aria-label": `Remove ${file.name}` }),
    );
  }

  function set(views) {
    chosen = views;
    show(list, chosen.map(tile));
  }

  const hint =
    input.kind === "array" &&
    note("This model does not say how it reads files, so it takes one row of its input as a NumPy array.");
  return { element: h("div", {}, list, zone, hint), get: () => chosen, set };
}

function row(input, _, { changed, failed }) {
  const cells = input.columns.map(({ levels }) =>
    levels
      ? h("select", {}, ["", ...levels].map((level, i) => h("option", { value: i ? i - 1 : "" }, level)))
      : h("input", { type: "text", inputmode: "decimal", spellcheck: "false" }),
  );

  // Cells copied from a spreadsheet: one row, from the focused field on, or a header and a row.
  function paste(event) {
    const text = event.clipboardData.getData("text/plain").replace(/[\r\n]+$/, "");
    if (!text.includes("\t")) return;
    event.preventDefault();
    const lines = text.split(/\r?\n/).map((line) => line.split("\t"));
    const start = Math.max(cells.indexOf(event.target), 0);
    const values = lines.at(-1);
    const places = values.map((_, i) =>
      lines[1] ? input.columns.findIndex(({ name }) => key(name) === key(lines[0][i] ?? "")) : start + i,
    );
    if (lines.length > 2 || places.every((place) => place < 0)) {
      return failed("Paste one row, with or without its header.");
    }
    if (places.at(-1) >= cells.length) {
      return failed(`That row has ${values.length} cells for ${plural(cells.length - start, "field")}.`);
    }
    const typed = cells.map((cell) => (lines[1] ? "" : cell.value));
    for (const [i, place] of places.entries()) {
      if (place < 0) continue;
      const { name, levels } = input.columns[place];
      typed[place] = levels && key(values[i]) ? levels.map(key).indexOf(key(values[i])) : values[i].trim();
      if (typed[place] === -1) return failed(`${name} has no level “${values[i]}”.`);
    }
    set(typed);
    changed();
    const absent = input.columns.filter((_, place) => lines[1] && !places.includes(place));
    if (absent.length) failed(`The pasted header lacks ${absent.map(({ name }) => name).join(", ")}.`);
  }

  const set = (values) => cells.forEach((cell, i) => (cell.value = values?.[i] ?? ""));
  const fields = cells.map((cell, i) => h("label", {}, h("span", {}, input.columns[i].name), cell));
  const element = h("div", { class: "fields", onpaste: paste, oninput: changed }, fields);
  return { element, get: () => cells.map((cell) => cell.value), set };
}

function text(_, title, { changed }) {
  // A spell checker may send the text to its maker.
  const element = h("textarea", { rows: 7, spellcheck: "false", "aria-label": title, oninput: changed });
  return { element, get: () => element.value, set: (value) => (element.value = value ?? "") };
}

// One editor of a row or text for each view.
function typed(input, title, context) {
  let views = [];
  const list = h("div");
  const make = () => (input.kind === "table" ? row : text)(input, title, context);
  const more = button("Add a view", () => {
    views.push(make());
    draw();
    views.at(-1).element.closest("fieldset").querySelector("input, select, textarea").focus();
  });

  function framed(view, i) {
    const remove = () => {
      views.splice(i, 1);
      draw();
      more.focus();
      context.changed();
    };
    const legend = h("legend", {}, `View ${i + 1}`);
    const removal = button("Remove", remove, { class: "link", "aria-label": `Remove view ${i + 1}` });
    return h("fieldset", { class: "view" }, legend, view.element, removal);
  }

  const draw = () => show(list, views.map(input.several ? framed : (view) => view.element));

  function set(values) {
    views = (values.length ? values : [null]).map((value) => {
      const view = make();
      view.set(value);
      return view;
    });
    draw();
  }

  set([]);
  const hint = input.kind === "table" && note("You can paste a row from a spreadsheet.");
  const element = h("div", {}, list, input.several && more, hint);
  return { element, get: () => views.map((view) => view.get()), set };
}

export const isFile = (input) => input.kind === "image" || input.kind === "array";

export function editor(input, context) {
  const title = input.name ?? (input.several ? "Views" : TITLES[input.kind]);
  const made = (isFile(input) ? files : typed)(input, title, context);
  return { ...made, element: h("fieldset", {}, h("legend", {}, title), made.element) };
}
