// The controls for the request's `init_image` and its `mask_image`.

import { Mask } from "./mask.js";

const HELP = "Paint what should change, or leave it to change all. By keyboard: the arrows move, and Space lowers or lifts the brush.";
const NO_PREVIEW = "This browser can't show the file, so no mask can be painted. The server may still read it.";
const MAX_HEIGHT_REM = 22;
const $ = (id) => document.getElementById(id);

// Holds the file that the user chose, dropped or pasted, and shows it under the mask editor.
export class InitImage {
  file = null;

  constructor(onChange) {
    this.mask = new Mask({ canvas: $("mask"), brush: $("brush"), size: $("brush-size"), eraser: $("eraser"), onChange });
    $("photo-file").addEventListener("change", ({ target }) => this.#useFirst(target.files));
    $("clear-mask").addEventListener("click", () => this.mask.clear());
    $("save-mask").addEventListener("click", () => this.#saveMask());
    $("remove-photo").addEventListener("click", () => {
      this.set(null);
      $("photo-file").focus();
    });
    $("photo").addEventListener("load", () => this.#showPreview(true));
    $("photo").addEventListener("error", () => this.#showPreview(false));
    document.addEventListener("paste", ({ clipboardData }) => {
      // Text from an office program comes with an image of itself.
      if (!clipboardData.types.includes("text/plain")) this.#useFirst(clipboardData.files);
    });
    for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, (event) => this.#onDrag(event));
  }

  set(file) {
    this.file = file;
    URL.revokeObjectURL($("photo").src);
    if (file) $("photo").src = URL.createObjectURL(file);
    $("photo-file").value = "";
    $("photo-name").textContent = file?.name ?? "";
    $("photo-tools").hidden = !file;
    this.mask.clear();
  }

  // Returns the request's fields for the image and the mask.
  async fields() {
    if (!this.file) return {};
    if (this.mask.isEmpty) return { init_image: this.file };
    return { init_image: this.file, mask_image: await this.mask.toFile() };
  }

  #useFirst(files) {
    if (files.length) this.set(files[0]);
  }

  // A drop counts anywhere on the page. Otherwise, after a near miss, the browser would leave the page to open the file.
  #onDrag(event) {
    if (!event.dataTransfer.types.includes("Files") || /^(control|reference)_image/.test(event.target.name)) return;
    event.preventDefault();
    $("drop").classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") this.#useFirst(event.dataTransfer.files);
  }

  #showPreview(isReadable) {
    $("mask-editor").hidden = $("mask-tools").hidden = !isReadable;
    $("photo-help").textContent = isReadable ? HELP : NO_PREVIEW;
    if (!isReadable) return;
    const { naturalWidth: width, naturalHeight: height } = $("photo");
    this.mask.resize(width, height);
    $("mask-editor").style.width = `min(100%, ${(MAX_HEIGHT_REM * width) / height}rem)`;
  }

  async #saveMask() {
    const href = URL.createObjectURL(await this.mask.toFile());
    Object.assign(document.createElement("a"), { href, download: "mask.png" }).click();
  }
}
