// Talking to the server. Changes are saved one at a time and in order, and none is dropped in silence.

const UNREACHABLE = "The server does not answer. If it has ended, start lungdet review again, open its new address, and repeat there what was not saved.";
const RETRY_MS = 2000;

export async function request(path, options) {
  const response = await fetch(path, options).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (response.ok) return response;
  throw Object.assign(new Error(await response.text()), { status: response.status });
}

export async function getJson(path) {
  return (await request(path)).json();
}

export class Saver {
  queue = [];
  failure = "";

  // `onSaved` gets a job and the server's answer, and `onRefused` a job and why it can never be saved.
  constructor({ onSaved, onRefused, onState }) {
    Object.assign(this, { onSaved, onRefused, onState });
  }

  // A job has the `scan`'s index and the `change`.
  save(job) {
    if (this.queue.push(job) === 1) this.flushed = this.flush();
    this.onState();
  }

  async flush() {
    while (this.queue.length) {
      const job = this.queue[0];
      const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(job.change) };
      const outcome = await request(`scans/${job.scan}`, options).then((response) => response.json()).catch((error) => error);
      const isFinal = !(outcome instanceof Error) || [400, 409, 413].includes(outcome.status);
      this.failure = isFinal ? "" : outcome.message;
      if (isFinal) {
        this.queue.shift();
        outcome instanceof Error ? this.onRefused(job, outcome.message) : this.onSaved(job, outcome);
      }
      this.onState();
      if (!isFinal) await new Promise((resume) => setTimeout(resume, RETRY_MS));
    }
  }
}
