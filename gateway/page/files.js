// Reads the user's image files, and names the files that the page offers.

import { create } from "./dom.js";
import { IMAGE_NAMES } from "./format.js";

const MAX_MEGABYTES = 60;
// How each kind of file that the server reads begins. A file's name and type can't be relied on.
const SIGNATURES = {
  jpeg: /^\xff\xd8\xff/,
  png: /^.PNG/s,
  webp: /^RIFF....WEBP/s,
  avif: /^....ftypavi[fs]/s,
  heic: /^....ftyp(he[iv].|m[is]f1)/s,
  gif: /^GIF8/,
  tiff: /^(II[*+]\0|MM\0[*+])/,
  bmp: /^BM/,
};
export const PHOTO_LIMITS = `JPEG, PNG, WebP, AVIF, HEIC, GIF, TIFF or BMP, up to ${MAX_MEGABYTES} MB`;

export const asText = (buffer, start, end) => new TextDecoder("latin1").decode(buffer.slice(start, end));

// Returns a file under a name that no other has, so that a curl command can't send the wrong one.
// The name has only characters that curl and the browser's downloads leave alone.
export function uniqueFile(content, stem, format) {
  const [number] = crypto.getRandomValues(new Uint32Array(1));
  const name = `${stem.replace(/\W+/g, "-").slice(0, 40).replace(/^-|-$/g, "") || "photo"}-${number.toString(36)}.${format}`;
  return new File([content], name, { type: `image/${format}` });
}

// Returns a copy of an image file, which still works after the original has been moved or changed.
export async function copyImage(file) {
  if (file.size > MAX_MEGABYTES * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_MEGABYTES} MB.`);
  const content = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} can't be read. It may have been moved, or be a folder.`);
  });
  const format = Object.keys(SIGNATURES).find((each) => SIGNATURES[each].test(asText(content, 0, 12)));
  if (!format) throw new Error(`${file.name} is not a photo. Use ${PHOTO_LIMITS}.`);
  return uniqueFile(content, file.name.replace(/\.[^.]*$/, ""), format);
}

// Returns a link that saves each of a request's input images.
export function linksToInputs(fields) {
  return Object.entries(IMAGE_NAMES).filter(([name]) => fields[name]).map(([name, words]) => {
    const file = fields[name];
    return create("a", { className: "button", textContent: `Save ${words}`, href: URL.createObjectURL(file), download: file.name });
  });
}
