// The settings form. Its choices and limits come from /openapi.json, and its defaults from the model's description.

const DEFAULT_MODEL = "sd";
const NEED_A_PHOTO = ["strength", "restore_size", "reference_image_2", "reference_image_3", "reference_image_4"];

export class Settings {
  #models = new Map();

  constructor(form) {
    this.form = form;
  }

  get hasModels() {
    return this.#models.size > 0;
  }

  get #model() {
    return this.#models.get(this.form.elements.model.value);
  }

  get #needsPrompt() {
    return this.#model?.required_inputs?.includes("prompt") ?? true;
  }

  // Gives each control its tooltip, choices and limits.
  applySchema(openapi) {
    const { schema } = openapi.paths["/v1/images/edits"].post.requestBody.content["multipart/form-data"];
    for (const [name, field] of Object.entries(schema.properties)) {
      const control = this.form.elements[name];
      if (!control) continue;
      control.title = field.description.replaceAll("`", "");
      if (field.enum) control.replaceChildren(new Option("as usual", ""), ...field.enum.map((word) => new Option(word)));
      if (control.type === "number" && "minimum" in field) Object.assign(control, { min: field.minimum, max: field.maximum });
    }
  }

  // Fills the list of models, and keeps the user's choice.
  setModels(models) {
    const select = this.form.elements.model;
    const chosen = select.value || DEFAULT_MODEL;
    const namesBefore = [...this.#models.keys()].join();
    this.#models = new Map(models.map((model) => [model.id, model.details]));
    if ([...this.#models.keys()].join() === namesBefore) return;
    select.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  }

  // Shows the chosen model's defaults as placeholders, and only the controls that it has a use for.
  update({ hasInitImage, hasMask }) {
    const model = this.#model;
    if (!model) return;
    const [width, height] = hasInitImage ? ["photo's", "photo's"] : model.native_size;
    const strength = hasMask ? model.defaults.strength_with_mask : model.defaults.strength;
    let prompt = ["demo", "demo-transformer"].includes(model.source) ? "a red circle on a blue background" : "a lighthouse at dawn";
    if (!this.#needsPrompt) prompt = model.defaults.prompt ?? "optional";
    for (const [name, value] of Object.entries({ ...model.defaults, width, height, strength, prompt })) {
      this.form.elements[name]?.setAttribute("placeholder", value);
    }
    for (const label of this.form.querySelectorAll("[data-if-supported]")) {
      const { name } = label.control;
      // Stock Triton shows the description that was exported, and in the first format that lists no inputs.
      const isSupported = model.inputs?.includes(name) ?? true;
      const isUsable = isSupported && (hasInitImage || !NEED_A_PHOTO.includes(name));
      label.hidden = !isUsable;
      label.control.disabled = !isUsable;
    }
    for (const option of this.form.elements.scheduler.options) {
      option.hidden = Boolean(option.value) && !(model.schedulers?.includes(option.value) ?? true);
      if (option.hidden) option.selected = false;
    }
  }

  // Returns only the fields that the user has set, so that the model's defaults apply to the rest.
  get fields() {
    const isSet = ([name, value]) => (name === "prompt" && this.#needsPrompt) || (value instanceof File ? value.name : value);
    return Object.fromEntries([...new FormData(this.form)].filter(isSet));
  }
}
