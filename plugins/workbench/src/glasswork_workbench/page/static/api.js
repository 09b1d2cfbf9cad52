// Requests to the server that sent the page.

export async function ask(method, path, body) {
  const options = { method, keepalive: method === "DELETE" };
  if (body !== undefined) {
    options.headers = { "Content-Type": "application/json" };
    options.body = JSON.stringify(body);
  }
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new Error("Glasswork does not answer. Is it still running?");
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { status: response.status });
  return answer;
}

// One case on the server, which is read again if the server has forgotten it.
export class Case {
  constructor(inputs) {
    this.inputs = inputs;
  }

  async open() {
    const opened = await ask("POST", "cases", { inputs: this.inputs });
    this.id = opened.id;
    if (this.closed) this.close();
    return opened;
  }

  async ask(action, given) {
    const send = () => ask("POST", `cases/${this.id}/${action}`, { given });
    try {
      return await send();
    } catch (error) {
      if (error.status !== 410 || this.closed) throw error;
      await (this.reopening ??= this.open().finally(() => (this.reopening = null)));
      return send();
    }
  }

  source(column) {
    return ask("POST", "source", { inputs: this.inputs, column });
  }

  close() {
    this.closed = true;
    if (this.id) ask("DELETE", `cases/${this.id}`).catch(() => {});
  }
}

// Runs one job at a time. Of those that arrive meanwhile, only the last is run.
// A job gets a function that tells whether it is still the last.
export function latest() {
  let running = false;
  let waiting = null;
  return async (job) => {
    waiting = job;
    if (running) return;
    running = true;
    try {
      while (waiting) {
        const current = waiting;
        waiting = null;
        await current(() => !waiting);
      }
    } finally {
      running = false;
    }
  };
}
