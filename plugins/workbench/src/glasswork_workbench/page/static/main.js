import { ask } from "./api.js";
import { setUpCase } from "./case.js";
import { $, show } from "./dom.js";
import { setUpResults } from "./results.js";

try {
  const { model, results, samples } = await ask("GET", "page");
  const nav = document.querySelector("nav");
  const route = () => {
    const browsing = !model || (location.hash === "#results" && results.length > 0);
    $("case-view").hidden = browsing;
    $("results-view").hidden = !browsing;
    for (const link of nav.children) link.setAttribute("aria-current", (link.hash === "#results") === browsing && "page");
    if (browsing && !$("choices").children.length) setUpResults(results);
  };
  nav.hidden = !model || !results.length;
  $("demo").hidden = !samples.length;
  show($("about"), model?.about);
  addEventListener("hashchange", route);
  route();
  if (model) setUpCase(model, samples);
} catch (error) {
  show($("failure"), error.message);
}
