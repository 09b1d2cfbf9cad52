// Saved results, side by side. Each is in a frame in which no script runs.

import { $, busy, h, show } from "./dom.js";

function pane({ name, method }, position) {
  const waiting = busy("Drawing…");
  const frame = h("iframe", { title: name, sandbox: "allow-same-origin", src: `results/${position}` });
  frame.onload = () => {
    waiting.remove();
    const body = frame.contentDocument?.body;
    if (!body) return frame.replaceWith(h("p", { class: "error" }, "Glasswork does not answer. Is it still running?"));
    new ResizeObserver(() => (frame.style.height = `${body.offsetHeight + 4}px`)).observe(body);
  };
  const title = h("div", { class: "title" }, h("h2", {}, name), method && h("span", { class: "tag" }, method));
  return h("section", { class: "card", "aria-label": name, "data-position": position }, title, waiting, frame);
}

export function setUpResults(results) {
  const panes = [];
  function toggle(position, shown) {
    panes[position]?.remove();
    if (!shown) return;
    const later = [...$("panes").children].find((other) => other.dataset.position > position);
    $("panes").insertBefore((panes[position] = pane(results[position], position)), later ?? null);
  }
  const choice = ({ name }, i) => {
    const onchange = (event) => toggle(i, event.target.checked);
    if (i < 2) toggle(i, true);
    return h("label", {}, h("input", { type: "checkbox", checked: i < 2, onchange }), name);
  };
  show($("choices"), results.map(choice));
}
