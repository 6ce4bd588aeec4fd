// The photo that a request starts from, and its mask. Every change to either can be undone.

import { $, showFile } from "./dom.js";
import { Mask } from "./mask.js";
import { upright } from "./upright.js";

const HELP = "Paint what should change, or leave it to change all. By keyboard: the arrows move, and Space lowers or lifts the brush.";
const NO_PREVIEW = "This browser can't show the file, so no mask can be painted. The server may still read it.";

export class Photo {
  // The states before this one, the oldest first.
  #history = [];
  // Settles once the editor shows the latest state.
  #shown = Promise.resolve();
  #fileInEditor = null;
  file = null;
  strokes = [];

  constructor(onChange) {
    this.onChange = onChange;
    this.mask = new Mask((stroke) => this.set(this.file, [...this.strokes, stroke]));
    $("undo").addEventListener("click", () => this.undo());
    $("clear-mask").addEventListener("click", () => this.set(this.file));
    $("remove-photo").addEventListener("click", () => {
      this.set(null);
      $("photo-file").focus();
    });
  }

  set(file, strokes = []) {
    if (file === this.file && !strokes.length && !this.strokes.length) return;
    this.#history.push({ file: this.file, strokes: this.strokes });
    this.#change({ file, strokes });
  }

  undo() {
    if (this.#history.length) this.#change(this.#history.pop());
  }

  // Returns the request's fields for the photo and the mask.
  async fields() {
    await this.#shown;
    if (!this.file) return {};
    if (this.mask.isEmpty) return { init_image: this.file };
    return { init_image: this.file, mask_image: await this.mask.toFile() };
  }

  #change(state) {
    Object.assign(this, state);
    this.#shown = this.#shown.then(() => this.#show(state));
  }

  async #show({ file, strokes }) {
    if (file && file !== this.#fileInEditor) await this.#load(file);
    this.mask.show(strokes);
    $("photo-name").textContent = file?.name ?? "";
    $("photo-tools").hidden = $("remove-photo").hidden = !file;
    $("undo").disabled = !this.#history.length;
    this.onChange();
  }

  async #load(file) {
    this.#fileInEditor = file;
    showFile($("photo"), await upright(file));
    const isReadable = await new Promise((done) => Object.assign($("photo"), { onload: () => done(true), onerror: () => done(false) }));
    $("mask-editor").hidden = $("mask-tools").hidden = !isReadable;
    $("photo-help").textContent = isReadable ? HELP : NO_PREVIEW;
    if (!isReadable) return;
    const { naturalWidth: width, naturalHeight: height } = $("photo");
    this.mask.resize(width, height);
    $("mask-editor").style.setProperty("--aspect", width / height);
  }
}
