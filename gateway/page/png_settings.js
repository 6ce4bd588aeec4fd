// Reads the settings that sdtriton writes into its PNGs.

import { asText } from "./files.js";
import { parseJson } from "./json.js";

// The WebUI API's pictures have WebUI's own text in `parameters`, and ours in `sdtriton`.
const SETTINGS_CHUNK = /^(?:parameters|sdtriton)\0(\{.*)/s;

// Returns the settings, or null if the file is not a picture that we made.
export async function readSettings(file) {
  if (file.type !== "image/png") return null;
  const content = await file.arrayBuffer();
  // After a signature of 8 bytes, each chunk has a length, a type, its data and a checksum.
  for (let at = 8; at + 8 <= content.byteLength; ) {
    const end = at + 8 + new DataView(content).getUint32(at);
    const json = asText(content, at + 4, at + 8) === "tEXt" && asText(content, at + 8, end).match(SETTINGS_CHUNK)?.[1];
    try {
      const settings = json && parseJson(json);
      // Other programs write JSON there too.
      if (settings?.prompt_syntax && settings.seed) return settings;
    } catch {
      // WebUI's text starts with the prompt, which may start with a brace.
    }
    at = end + 4;
  }
  return null;
}
