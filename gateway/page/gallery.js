// The gallery shows the images of this visit, newest first.

// Adds a card for a `completed` event. `request` is the one that generates this image again.
export function addImage({ b64_json, info, output_format, size }, request, { onEdit, onSeed, onCopy }) {
  const card = document.getElementById("card").content.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  const { seed } = request.fields;
  // The pipeline's default or its hook may have set the prompt.
  const { prompt } = info;
  const bytes = Uint8Array.from(atob(b64_json), (letter) => letter.charCodeAt(0));
  const file = new File([bytes], `picture-${seed}.${output_format}`, { type: `image/${output_format}` });
  const url = URL.createObjectURL(file);
  const seconds = Object.values(info.timings).reduce((sum, each) => sum + each, 0);
  const warnings = [...info.warnings];
  if (info.flagged) warnings.unshift("The safety checker withheld this picture.");

  Object.assign(part("img"), { src: url, alt: prompt || "A picture with no prompt" });
  part(".prompt").textContent = prompt;
  part(".facts").textContent = `seed ${seed} · ${size} · ${info.steps}\u00a0steps · ${seconds.toFixed(1)}\u00a0s`;
  part(".warnings").textContent = warnings.join("\n");
  Object.assign(part(".save"), { href: url, download: file.name });
  part(".edit").addEventListener("click", () => onEdit(file));
  part(".reuse").addEventListener("click", () => onSeed(seed));
  part(".copy").addEventListener("click", () => onCopy(request));
  document.getElementById("empty").hidden = true;
  document.getElementById("gallery").prepend(card);
}
