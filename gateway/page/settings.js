// The settings form. Its choices and limits come from /openapi.json, and its defaults from the model's description.

import { $ } from "./dom.js";
import { LoraPicker } from "./loras.js";

const DEFAULT_MODEL = "sd";
const MAX_SEED = 2n ** 63n - 1n;

export class Settings {
  // Each served model's description, by its name.
  #models = new Map();
  #loras = new LoraPicker();
  hasSchema = false;

  constructor(form) {
    this.form = form;
    this.controls = form.elements;
  }

  get model() {
    return this.#models.get(this.controls.model.value);
  }

  // Whether the chosen model has a use for an input.
  takes(name) {
    return this.model?.inputs?.includes(name) ?? false;
  }

  // Gives each control its tooltip, choices and limits.
  applySchema(openapi) {
    const { schema } = openapi.paths["/v1/images/edits"].post.requestBody.content["multipart/form-data"];
    for (const [name, field] of Object.entries(schema.properties)) {
      const control = this.controls[name];
      if (!control?.name) continue;
      control.title = field.description.replaceAll("`", "");
      for (const word of field.enum ?? []) addOption(control, word);
      if (control.type !== "number" || !("maximum" in field)) continue;
      Object.assign(control, { min: field.minimum, max: field.maximum });
      control.insertAdjacentElement("beforebegin", document.createElement("small")).textContent = `${control.min}–${control.max}`;
    }
    this.hasSchema = true;
  }

  // Fills the list of models. The chosen one stays chosen even if it has gone, since another would draw differently.
  setModels(models) {
    const select = this.controls.model;
    this.#models = new Map(Object.entries(models));
    const chosen = select.value || (this.#models.has(DEFAULT_MODEL) ? DEFAULT_MODEL : Object.keys(models)[0]);
    for (const option of [...select.options]) if (option.value !== chosen && !this.#models.has(option.value)) option.remove();
    for (const name of this.#models.keys()) addOption(select, name);
    if (select.value !== chosen) select.value = chosen;
  }

  // Shows the chosen model's defaults and limits, and only the controls that it has a use for.
  update({ hasPhoto, hasMask }) {
    const { model, controls } = this;
    const isGone = !model && controls.model.value;
    $("model-gone").textContent = isGone ? `The model ${controls.model.value} is not loaded. Choose another, or wait for it.` : "";
    controls.model.setCustomValidity($("model-gone").textContent);
    const isSeed = /^\d*$/.test(controls.seed.value) && BigInt(controls.seed.value) <= MAX_SEED;
    controls.seed.setCustomValidity(isSeed ? "" : `The seed is a whole number from 0 to ${MAX_SEED}.`);
    if (!model) return;
    this.#showDefaults(hasPhoto, hasMask);
    const [width, height] = model.max_size;
    $("size-limit").textContent = `Up to ${width}x${height}, or as many pixels with no side over ${2 * Math.max(width, height)}.`;
    this.#loras.setModel(controls.model.value, model.lora_rank);
    const conditions = { "": true, photo: hasPhoto, "no-photo": !hasPhoto, hires: !hasPhoto && controls.hires.checked };
    for (const label of this.form.querySelectorAll("[data-if-supported]")) {
      // Stock Triton shows the description that was exported, and in the first format that lists no inputs.
      const isSupported = !model.inputs || this.takes(label.control.name);
      label.hidden = label.control.disabled = !(isSupported && conditions[label.dataset.ifSupported]);
    }
    for (const option of controls.scheduler.options) {
      option.hidden = Boolean(option.value) && !(model.schedulers?.includes(option.value) ?? true);
      if (option.hidden) option.selected = false;
    }
  }

  // Only the fields that the user has set, so that the model's defaults apply to the rest.
  get fields() {
    const entries = [...new FormData(this.form), ["loras", this.#loras.value]];
    const fields = Object.fromEntries(entries.filter(([name, value]) => value || (name === "prompt" && this.#needsPrompt)));
    // A form leaves out a box that is not ticked, but the model's default may be two passes.
    if (!this.controls.hires.disabled) fields.hires ??= "0";
    return fields;
  }

  // Takes a request's fields or a picture's settings. A control that they don't name is emptied, except the model's.
  set fields(fields) {
    for (const control of this.form.querySelectorAll("[name]")) {
      const value = fields[control.name] ?? (control.name === "model" ? control.value : "");
      if (control.options) addOption(control, String(value));
      if (control.type === "checkbox") control.checked = Boolean(Number(value));
      else control.value = value;
    }
    this.#loras.value = String(fields.loras ?? "");
  }

  get #needsPrompt() {
    return this.model?.required_inputs?.includes("prompt") ?? true;
  }

  #showDefaults(hasPhoto, hasMask) {
    const { defaults, native_size, source } = this.model;
    const [width, height] = hasPhoto ? ["photo's", "photo's"] : native_size;
    const strength = hasMask ? defaults.strength_with_mask : defaults.strength;
    let prompt = ["demo", "demo-transformer"].includes(source) ? "a red circle on a blue background" : "a lighthouse at dawn";
    if (!this.#needsPrompt) prompt = defaults.prompt ?? "optional";
    for (const [name, value] of Object.entries({ ...defaults, width, height, strength, prompt })) {
      this.controls[name]?.setAttribute("placeholder", value ?? "");
    }
    // The box follows this until the user sets it.
    this.controls.hires.defaultChecked = Boolean(defaults.hires);
  }
}

function addOption(select, value) {
  if (![...select.options].some((option) => option.value === value)) select.add(new Option(value, value));
}
