// Shows how far one request has come: in words, as a bar, and as a preview of each image.

import { imageOf } from "./api.js";
import { $, empty, fromTemplate, showFile } from "./dom.js";
import { describeProgress, pluralize } from "./format.js";

export class Progress {
  // The latest progress of each unfinished image, by its index.
  #jobs = new Map();
  #startedAt = null;
  done = 0;

  constructor(total) {
    this.total = total;
    this.previews = Array.from({ length: total }, () => fromTemplate("preview"));
    $("previews").append(...this.previews);
    $("bar").removeAttribute("value");
    $("progress").textContent = "Sending…";
  }

  update(event) {
    const preview = this.previews[event.index];
    if (event.type.endsWith(".partial_image")) return showFile(preview.querySelector("img"), imageOf(event));
    if (event.type.endsWith(".completed")) {
      this.#jobs.delete(event.index);
      this.done += 1;
      preview.hidden = true;
    } else {
      this.#jobs.set(event.index, event);
    }
    this.#startedAt ??= performance.now();
    const jobs = [...this.#jobs.values()];
    $("bar").value = jobs.reduce((sum, job) => sum + job.step / (job.steps || 1), this.done) / this.total;
    $("progress").textContent = describeProgress(jobs, this.done, this.total, (performance.now() - this.#startedAt) / 1000);
  }

  end(isCancelled) {
    empty($("previews"));
    const made = this.done ? `Made ${pluralize(this.done, "picture")}.` : "No picture was made.";
    $("progress").textContent = isCancelled ? "Cancelled." : made;
  }
}
