// The gallery shows a card for each picture, newest first. A card has all that is needed to make its picture again.

import { imageOf } from "./api.js";
import { $, create, empty, fromTemplate, showFile } from "./dom.js";
import { linksToInputs, uniqueFile } from "./files.js";
import { inPlainWords } from "./format.js";
import * as storage from "./storage.js";

// These are shown in another way, or say how the request went.
const NOT_LISTED = ["timings", "warnings", "flagged", "predicted_seconds", "device_seconds", "rows_a_call", "output_encoding", "embed_settings"];

export class Gallery {
  // `actions` has a function for each of a card's buttons, by its class. Each is given the card's picture.
  constructor(actions) {
    this.actions = { ...actions, delete: (picture) => this.#delete(picture) };
    $("gallery-note").textContent = `This browser keeps your newest ${storage.MAX_PICTURES} pictures, with their photos and settings.`;
    storage.loadAll().then(
      (pictures) => $("cards").append(...pictures.reverse().map((picture) => this.#card(picture))),
      () => ($("gallery-note").textContent = "This browser keeps no pictures for the page. Save those that you want before you leave."),
    );
  }

  // Adds the picture of a `completed` event. `request` has the fields that were sent, and the mask's strokes.
  async add(event, { fields: { n, ...fields }, strokes }) {
    const { info, model, index } = event;
    const file = uniqueFile(imageOf(event), `picture-${info.seed}`, event.output_format);
    const seed = fields.seed ? String(BigInt(fields.seed) + BigInt(index)) : info.seed;
    const picture = { id: `${Date.now()}-${file.name}`, file, info, fields: { ...fields, model, seed }, strokes };
    $("cards").prepend(this.#card(picture));
    try {
      for (const id of await storage.add(picture)) warnOfLoss(id, `only the newest ${storage.MAX_PICTURES} are kept`);
    } catch {
      warnOfLoss(picture.id, "the browser's storage is full or blocked");
    }
  }

  #card(picture) {
    const { id, file, info, fields } = picture;
    const card = Object.assign(fromTemplate("card"), { id });
    const part = (selector) => card.querySelector(selector);
    const seconds = Object.values(info.timings).reduce((sum, each) => sum + each, 0);
    showFile(part("img"), file);
    // The pipeline's default or its hook may have set the prompt.
    part("img").alt = info.prompt || "A picture with no prompt";
    part(".prompt").textContent = info.prompt;
    part(".facts").textContent = `${fields.model} · seed ${fields.seed} · ${info.width}x${info.height} · ${info.steps}\u00a0steps · ${seconds.toFixed(1)}\u00a0s`;
    part(".warnings").textContent = info.warnings.map(inPlainWords).join("\n");
    for (const [name, value] of Object.entries({ ...fields, ...info })) {
      if (NOT_LISTED.includes(name) || value === null || value === "" || value instanceof File) continue;
      const text = typeof value === "object" ? JSON.stringify(value) : value;
      part("dl").append(create("dt", { textContent: name.replaceAll("_", " ") }), create("dd", { textContent: text }));
    }
    Object.assign(part(".save"), { href: part("img").src, download: file.name });
    part(".row").append(...linksToInputs(fields));
    for (const [name, action] of Object.entries(this.actions)) part(`.${name}`).addEventListener("click", () => action(picture));
    return card;
  }

  async #delete({ id }) {
    if (!confirm("Delete this picture?")) return;
    const card = $(id);
    try {
      await storage.remove(id);
    } catch {
      if (!card.querySelector(".loss").textContent) return alert("The browser could not delete it from its storage.");
    }
    empty(card);
    card.remove();
  }
}

function warnOfLoss(id, reason) {
  $(id)?.querySelector(".loss").replaceChildren(`Save this picture. It will be gone after a reload, since ${reason}.`);
}
