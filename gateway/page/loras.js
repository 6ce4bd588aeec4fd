// Lets the user pick LoRAs from those that the model has, and give each a scale.

import { get } from "./api.js";
import { $, fromTemplate } from "./dom.js";

export class LoraPicker {
  #model = null;

  constructor() {
    // LoRAs can be added while the server runs.
    $("lora-choice").addEventListener("focus", () => this.#list());
    $("lora-choice").addEventListener("change", ({ target }) => {
      this.#add(target.value);
      target.value = "";
    });
  }

  // Offers the LoRAs of the model with this name. `rank` is 0 if it takes none.
  setModel(name, rank) {
    const model = rank ? name : null;
    $("loras").hidden = $("loras").disabled = !model;
    $("lora-limit").textContent = `ranks up to ${rank} in all`;
    if (model === this.#model) return;
    this.#model = model;
    this.#list();
  }

  // The request's `loras`.
  get value() {
    if (!this.#model) return "";
    return [...$("lora-list").children].map((row) => `${row.dataset.name}:${row.querySelector("input").value}`).join();
  }

  set value(text) {
    $("lora-list").replaceChildren();
    for (const entry of text.split(",")) this.#add(...entry.split(":"));
  }

  #add(name, scale = 1) {
    if (!name || [...$("lora-list").children].some((row) => row.dataset.name === name)) return;
    const row = $("lora-list").appendChild(fromTemplate("lora"));
    row.dataset.name = row.querySelector("span").textContent = name;
    Object.assign(row.querySelector("input"), { value: scale, ariaLabel: `Scale of ${name}` });
    row.querySelector("button").addEventListener("click", () => row.remove());
  }

  async #list() {
    const model = this.#model;
    if (!model) return;
    const list = await get(`v1/models/${encodeURIComponent(model)}/loras`).catch(() => null);
    if (model !== this.#model) return;
    const names = list?.data.map(({ id }) => id) ?? [];
    const [heading, ...options] = $("lora-choice").options;
    heading.text = names.length ? "Add a LoRA…" : list ? "The model has none yet" : "They could not be listed";
    // The menu may be open, so it is left alone if it is right.
    if (options.map(({ value }) => value).join() !== names.join()) $("lora-choice").replaceChildren(heading, ...names.map((name) => new Option(name)));
  }
}
