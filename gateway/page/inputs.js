// All that the user gives a request: the settings and the images. It also fills them in from an earlier picture.

import { $ } from "./dom.js";
import { copyImage, PHOTO_LIMITS } from "./files.js";
import { Photo } from "./photo.js";
import { PhotoList } from "./photo_list.js";
import { readSettings } from "./png_settings.js";
import { Settings } from "./settings.js";

export class Inputs {
  #references = new PhotoList($("references"), ["reference_image_2", "reference_image_3", "reference_image_4"]);
  #control = new PhotoList($("control"), ["control_image"]);
  // Settles once the files that the user gave have been read.
  #reading = Promise.resolve();
  settings = new Settings($("settings"));
  photo = new Photo(() => this.update());

  // `showError` is given what is wrong with a file, or null when the user has changed something.
  constructor(showError) {
    this.showError = showError;
    $("photo-limits").textContent = PHOTO_LIMITS;
    $("settings").addEventListener("input", () => this.update());
    $("settings").addEventListener("change", ({ target }) => {
      if (target.type !== "file") return;
      this.#take([...target.files], target);
      target.value = "";
    });
    document.addEventListener("paste", ({ clipboardData }) => {
      // Text from an office program comes with an image of itself.
      if (!clipboardData.types.includes("text/plain")) this.#take([...clipboardData.files], document.body);
    });
    for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, (event) => this.#onDrag(event));
  }

  update() {
    const { settings, photo } = this;
    settings.update({ hasPhoto: Boolean(photo.file), hasMask: !photo.mask.isEmpty });
    if (!settings.model) return;
    $("references").hidden = !(photo.file && settings.takes("reference_image_2"));
    $("control").hidden = !settings.takes("control_image");
  }

  // Returns the request's fields, and the strokes of its mask.
  async read() {
    await this.#reading;
    const images = { ...(await this.photo.fields()), ...this.#references.fields, ...this.#control.fields };
    return { fields: { ...this.settings.fields, embed_settings: true, ...images }, strokes: this.photo.strokes };
  }

  // Takes what `read` returned.
  restore({ fields, strokes }) {
    this.settings.fields = this.#references.fields = this.#control.fields = fields;
    this.photo.set(fields.init_image ?? null, strokes);
    this.update();
  }

  // A drop counts anywhere on the page. Otherwise, after a near miss, the browser would leave the page to open the file.
  #onDrag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("drop").classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") this.#take([...event.dataTransfer.files], event.target);
  }

  // `target` is the element that the files were chosen with, or dropped on.
  #take(originals, target) {
    if (!originals.length) return;
    this.showError(null);
    showNotice("");
    this.#reading = this.#reading.then(async () => {
      const files = await Promise.all(originals.map(copyImage));
      const list = [this.#references, this.#control].find(({ box }) => box.contains(target));
      if (list) return list.add(files);
      const settings = files.length === 1 && (await readSettings(files[0]));
      // The button says that it chooses a photo. A drop doesn't say what it is for.
      if (settings && target.type !== "file") return this.#useSettings(settings, files[0]);
      this.#usePhotos(files);
      if (settings) showNotice("This picture holds its settings.", "Use them instead", () => {
        this.photo.undo();
        this.#useSettings(settings, files[0]);
      });
    }).catch(this.showError);
  }

  #usePhotos([first, ...others]) {
    this.photo.set(first);
    if (!others.length) return;
    if (!this.settings.takes("reference_image_2")) return showNotice("This model takes one photo, so it has the first.");
    this.#references.fields = {};
    this.#references.add(others);
  }

  #useSettings(settings, file) {
    const needsPhoto = (settings.strength ?? settings.image_guidance_scale ?? null) !== null;
    this.settings.fields = settings;
    if (!needsPhoto) this.photo.set(null);
    this.update();
    const { model } = this.settings;
    const sentences = [
      "The picture's settings are back.",
      !settings.model && "It names no model, so check that.",
      needsPhoto && "It also needs the photo that it was made from, and any mask.",
      settings.control_scale && "It also needs its control image.",
      model && settings.loras && !model.lora_rank && "This model can't use its LoRAs.",
      model && settings.hires && !this.settings.takes("hires") && "This model can't draw in two passes.",
    ];
    showNotice(sentences.filter(Boolean).join(" "), "Edit it as a photo", () => this.photo.set(file));
  }
}

// Tells the user what became of a file. The button offers the other thing that they may have meant.
export function showNotice(text, label, action) {
  $("notice").hidden = !text;
  $("notice-text").textContent = text;
  Object.assign($("notice-action"), { hidden: !action, textContent: label });
  $("notice-action").onclick = () => {
    showNotice("");
    action();
  };
}
