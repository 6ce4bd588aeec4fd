// The photo to start from, and its mask.

import { Mask } from "./mask.js";

const HELP = "Paint what should change, or leave it to change all. By keyboard: the arrows move, and Space lowers or lifts the brush.";
const NO_PREVIEW = "This browser can't show the file, so no mask can be painted. The server may still read it.";
const TALLEST_REM = 22;
const $ = (id) => document.getElementById(id);

export class Photo {
  file = null;

  constructor(onChange) {
    this.mask = new Mask({ canvas: $("mask"), brush: $("brush"), size: $("brush-size"), eraser: $("eraser"), onChange });
    $("photo-file").addEventListener("change", ({ target }) => this.#take(target.files));
    $("clear-mask").addEventListener("click", () => this.mask.clear());
    $("save-mask").addEventListener("click", () => this.#saveMask());
    $("remove-photo").addEventListener("click", () => {
      this.set(null);
      $("photo-file").focus();
    });
    $("photo").addEventListener("load", () => this.#show(true));
    $("photo").addEventListener("error", () => this.#show(false));
    document.addEventListener("paste", ({ clipboardData }) => {
      // Text from an office program comes with a picture of itself.
      if (!clipboardData.types.includes("text/plain")) this.#take(clipboardData.files);
    });
    for (const name of ["dragover", "dragleave", "drop"]) document.addEventListener(name, (event) => this.#drag(event));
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

  async fields() {
    if (!this.file) return {};
    return { init_image: this.file, ...(this.mask.isEmpty ? {} : { mask_image: await this.mask.toFile() }) };
  }

  #take(files) {
    if (files.length) this.set(files[0]);
  }

  // Anywhere on the page, or a near miss would leave it for the file.
  #drag(event) {
    if (!event.dataTransfer.types.includes("Files") || event.target.name === "control_image") return;
    event.preventDefault();
    $("drop").classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") this.#take(event.dataTransfer.files);
  }

  #show(isReadable) {
    $("easel").hidden = $("mask-tools").hidden = !isReadable;
    $("photo-help").textContent = isReadable ? HELP : NO_PREVIEW;
    if (!isReadable) return;
    const { naturalWidth: width, naturalHeight: height } = $("photo");
    this.mask.fit(width, height);
    $("easel").style.width = `min(100%, ${(TALLEST_REM * width) / height}rem)`;
  }

  async #saveMask() {
    const href = URL.createObjectURL(await this.mask.toFile());
    Object.assign(document.createElement("a"), { href, download: "mask.png" }).click();
  }
}
