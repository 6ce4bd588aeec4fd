// Turns a WebP as its EXIF says. The server does so, and browsers do so for every other format.

import { create } from "./dom.js";
import { asText } from "./files.js";

const ORIENTATION_TAG = 0x112;
// For each EXIF orientation: where the stored image's x axis points, and then its y axis.
const AXES = { 2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1], 5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0] };
const LONGEST_SIDE = 1024;

// Returns the image to show for a file. The file itself is what is sent.
export async function upright(file) {
  if (file.type !== "image/webp") return file;
  try {
    const content = await file.arrayBuffer();
    const chunk = findExifChunk(content);
    const axes = chunk && AXES[readOrientation(content.slice(chunk + 8))];
    if (!axes) return file;
    // The chunk is renamed, in case this browser would turn the image too.
    return await turn(await createImageBitmap(new Blob([file.slice(0, chunk), "JUNK", file.slice(chunk + 4)])), axes);
  } catch {
    // The server ignores damaged EXIF too.
    return file;
  }
}

// After a header of 12 bytes, each chunk has a name, a length, and data that is padded to an even length.
function findExifChunk(content) {
  for (let at = 12; at + 8 <= content.byteLength; ) {
    if (asText(content, at, at + 4) === "EXIF") return at;
    const length = new DataView(content).getUint32(at + 4, true);
    at += 8 + length + (length % 2);
  }
}

// EXIF is laid out as a TIFF: the byte order, the place of a table, and there a count and entries of 12 bytes.
function readOrientation(exif) {
  const start = asText(exif, 0, 4) === "Exif" ? 6 : 0;
  const isLittleEndian = asText(exif, start, start + 2) === "II";
  const view = new DataView(exif, start);
  const table = view.getUint32(4, isLittleEndian);
  for (let index = 0; index < view.getUint16(table, isLittleEndian); index++) {
    const entry = table + 2 + 12 * index;
    if (view.getUint16(entry, isLittleEndian) === ORIENTATION_TAG) return view.getUint16(entry + 8, isLittleEndian);
  }
}

function turn(image, axes) {
  const scale = LONGEST_SIDE / Math.max(image.width, image.height);
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = create("canvas", axes[0] ? { width, height } : { width: height, height: width });
  const context = canvas.getContext("2d");
  context.setTransform(...axes, canvas.width / 2, canvas.height / 2);
  context.drawImage(image, -width / 2, -height / 2, width, height);
  return new Promise((done) => canvas.toBlob(done));
}
