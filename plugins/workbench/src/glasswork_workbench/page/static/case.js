// A case from entry to corrected prediction.

import { Case, latest } from "./api.js";
import { conceptLine, legend } from "./concepts.js";
import { $, announce, busy, button, h, note, plural, show } from "./dom.js";
import { editor, isFile } from "./form.js";
import * as panels from "./panels.js";

const FEW_CONCEPTS = 12;
const PAUSE_MS = 150;
const WAITING = {
  empty: "Enter a case to see what the model finds in it.",
  changed: "Press “Read case” to see what the model finds.",
  reading: "Reading the case…",
  failed: "This case could not be read.",
};

const queues = { correct: latest(), rank: latest() };

// Everything that is shown about one case. Once it is closed, late answers are dropped.
class Review {
  constructor(model, inputs) {
    Object.assign(this, { model, case: new Case(inputs), given: {}, accepted: {} });
    Object.assign(this, { sources: [], tracing: Promise.resolve() });
  }

  async open() {
    const opened = await this.case.open();
    if (this.case.closed) return;
    this.kind = opened.prediction.kind;
    this.lines = this.model.concepts.map((concept, k) =>
      conceptLine(concept, k, opened, {
        correct: (code) => this.correct({ ...this.given, [k]: code }),
        locate: this.locate.bind(this),
      }),
    );
    $("filter").value = "";
    show($("legend"), legend(opened.groups));
    show($("concepts"), this.lines.map((line) => line.element));
    show($("next"), busy("Ranking the concepts…"));
    this.showPrediction(opened.prediction);
    this.rank();
  }

  close() {
    this.case.close();
    for (const id of ["concepts", "concept-error", "prediction", "next"]) show($(id));
  }

  showPrediction(prediction) {
    const count = Object.keys(this.accepted).length;
    const { elements, spoken } = panels.prediction(prediction, count > 0);
    show($("prediction"), elements);
    show($("state"), count ? plural(count, "correction") : "Uncorrected");
    $("state").classList.toggle("own", count > 0);
    $("reset").setAttribute("aria-disabled", count === 0);
    announce(spoken);
  }

  // Marks the corrections. A typed number waits until the server has read it.
  mark(given) {
    this.lines.forEach((line, k) => {
      if (given[k] !== this.given[k] && typeof given[k] !== "string") line.set(given[k]);
    });
    this.given = given;
  }

  correct(given) {
    this.mark(given);
    clearTimeout(this.pause);
    $("outcome").setAttribute("aria-busy", true);
    $("next").setAttribute("aria-busy", true);
    queues.correct(async (last) => {
      try {
        const answer = await this.case.ask("prediction", given);
        if (this.case.closed) return;
        this.accepted = answer.given;
        this.showPrediction(answer.prediction);
        show($("concept-error"));
      } catch (error) {
        if (this.case.closed) return;
        show($("concept-error"), error.message);
        $("concept-error").scrollIntoView({ block: "nearest" });
      } finally {
        $("outcome").setAttribute("aria-busy", !last());
      }
      if (!last()) return;
      this.mark(this.accepted); // The marks always belong to the prediction that is shown.
      this.pause = setTimeout(() => this.rank(), PAUSE_MS);
    });
  }

  rank() {
    const { given } = this;
    const current = () => !this.case.closed && given === this.given;
    queues.rank(async () => {
      let ranked = null;
      let problem = null;
      try {
        // The server gives up a ranking whenever a correction is waiting.
        while (!ranked && current()) ({ ranked } = await this.case.ask("next", given));
      } catch (error) {
        problem = note(error.message);
      }
      if (!current()) return;
      const focused = $("next").contains(document.activeElement);
      show($("next"), problem ?? panels.ranking(ranked, this.lines, this.kind, (line) => this.go(line)));
      $("next").setAttribute("aria-busy", false);
      if (focused) $("next").querySelector("button")?.focus();
      this.lines.forEach((line, k) => (line.flag.hidden = k !== ranked?.[0]?.concept));
    });
  }

  go(line) {
    if (line.element.hidden) this.filter(($("filter").value = ""));
    line.focus();
  }

  filter(text) {
    const wanted = text.trim().toLowerCase();
    for (const line of this.lines) line.element.hidden = !line.name.toLowerCase().includes(wanted);
  }

  // Sources are traced one at a time, and each once. One whose drawer has closed is skipped.
  locate(drawer, column, what) {
    const title = h("h4", {}, `Where ${what} comes from`);
    const wanted = () => !this.case.closed && !drawer.hidden && drawer.contains(title);
    show(drawer, title, busy("Tracing it to the input…"));
    this.tracing = this.tracing.then(async () => {
      if (!wanted()) return;
      let found;
      try {
        found = panels.source((this.sources[column] ??= await this.case.source(column)));
      } catch (error) {
        found = note(error.message);
      }
      if (!wanted()) return;
      show(drawer, title, found);
      if (drawer.parentElement.contains(document.activeElement)) announce("The source is ready.");
    });
  }
}

export function setUpCase(model, samples) {
  let review = null;
  const failed = (message) => show($("form-error"), message);
  const filesOnly = model.inputs.every(isFile);
  const editors = model.inputs.map((input) => editor(input, { limits: model.limits, changed, failed }));

  // A prediction is never shown beside an input that it does not belong to.
  function enter(state) {
    if (state !== "ready") review?.close();
    $("case-view").dataset.state = state;
    $("skip").hidden = state !== "ready";
    $("waiting").classList.toggle("busy", state === "reading");
    show($("waiting"), WAITING[state]);
    failed("");
  }

  function press(chosen) {
    for (const other of $("samples").querySelectorAll("button")) other.setAttribute("aria-pressed", other === chosen);
  }

  function changed() {
    press(null);
    if (!filesOnly) enter("changed");
    else if (editors.some((one) => one.get().length)) read();
    else enter("empty");
  }

  async function read() {
    enter("reading");
    announce(WAITING.reading);
    const own = (review = new Review(model, editors.map((one) => one.get())));
    try {
      await own.open();
      if (!own.case.closed) enter("ready");
    } catch (error) {
      if (own.case.closed) return null;
      enter("failed");
      failed(error.message);
    }
    return own.case.closed ? null : own;
  }

  const choices = samples.map((sample, i) =>
    button(sample.name, async () => {
      editors.forEach((one, k) => one.set(sample.inputs[k]));
      press(choices[i]);
      (await read())?.lines[sample.concept].open();
    }),
  );

  function clear() {
    editors.forEach((one) => one.set([]));
    press(null);
    enter("empty");
  }

  show($("inputs"), editors.map((one) => one.element));
  $("samples").append(...choices);
  $("samples").hidden = !choices.length;
  $("filter").hidden = model.concepts.length <= FEW_CONCEPTS;
  $("filter").oninput = () => review.filter($("filter").value);
  $("reset").onclick = () => review.correct({});
  $("skip").onclick = () => $("concepts-title").focus();
  $("clear").onclick = clear;
  $("form").onsubmit = (event) => {
    event.preventDefault();
    // Reading an unchanged case again would only drop its corrections.
    if ($("case-view").dataset.state !== "ready") read();
  };
  // A file that is dropped must not replace the page.
  for (const type of ["dragover", "drop"]) {
    addEventListener(type, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  }
  addEventListener("pagehide", clear);
  clear();
  choices[0]?.click();
}
