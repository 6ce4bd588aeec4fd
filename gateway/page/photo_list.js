// A list of input images that have no mask: the reference photos, or the control image.

import { empty, fromTemplate, showFile } from "./dom.js";
import { IMAGE_NAMES, pluralize } from "./format.js";
import { upright } from "./upright.js";

export class PhotoList {
  #files = [];

  // `names` are the request's fields that the images go into, in order.
  constructor(box, names) {
    Object.assign(this, { box, names });
  }

  get fields() {
    return this.box.hidden ? {} : Object.fromEntries(this.#files.map((file, index) => [this.names[index], file]));
  }

  set fields(fields) {
    this.#show(this.names.map((name) => fields[name]).filter(Boolean));
  }

  add(files) {
    const all = [...this.#files, ...files];
    this.#show(all.slice(0, this.names.length));
    const excess = all.length - this.names.length;
    if (excess > 0) throw new Error(`The model has no room for ${pluralize(excess, "more photo")}. Remove one first.`);
  }

  #show(files) {
    const list = this.box.querySelector("ul");
    this.#files = files;
    empty(list);
    for (const [index, file] of files.entries()) {
      const item = list.appendChild(fromTemplate("listed-photo"));
      const [image, name, button] = item.children;
      upright(file).then((shown) => showFile(image, shown));
      name.textContent = `${IMAGE_NAMES[this.names[index]]}: ${file.name}`;
      button.addEventListener("click", () => this.#show(files.toSpliced(index, 1)));
    }
  }
}
