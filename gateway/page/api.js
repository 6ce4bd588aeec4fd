// The page's calls to the gateway.

import { parseJson } from "./json.js";

const STORAGE_KEY = "sdtriton-key";
// A frozen server accepts a connection and never answers, and the browser would wait for minutes.
const TIMEOUT_MILLISECONDS = 5000;

// A failed call. `code` and `param` are the server's, if it sent them.
export class ApiError extends Error {
  constructor({ message, code, param }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

// The key lasts as long as the tab. In a browser that blocks storage, it lasts until a reload.
let key = null;
try {
  key = sessionStorage.getItem(STORAGE_KEY);
} catch {}

export const hasKey = () => key !== null;

export function setKey(newKey) {
  key = newKey;
  try {
    sessionStorage.setItem(STORAGE_KEY, key);
  } catch {}
}

export async function get(path) {
  const response = await call(path, { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  return response.json().catch(throwConnectionError);
}

export const pathFor = (fields) => `v1/images/${fields.init_image ? "edits" : "generations"}`;

// Sends a request for images, and yields its server-sent events. Aborting it disconnects, which cancels its jobs.
export async function* generate(fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, stream: true, progress: true })) {
    // A form changes the line breaks in text, but not in a file. To some models that is another prompt.
    body.append(name, String(value).includes("\n") ? new Blob([value]) : value);
  }
  const reader = (await call(pathFor(fields), { method: "POST", body, signal })).body.getReader();
  const decoder = new TextDecoder();
  let text = "";
  while (true) {
    const chunk = await reader.read().catch(throwConnectionError);
    if (chunk.done) return;
    const more = decoder.decode(chunk.value, { stream: true });
    text += more;
    // A large picture is one line of many chunks, and splitting it anew for each would take long.
    if (!more.includes("\n")) continue;
    const lines = text.split("\n");
    // The last line may be incomplete, so it waits for the next chunk.
    text = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = parseJson(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error);
      yield event;
    }
  }
}

// Returns the image of a `completed` or `partial_image` event.
export function imageOf({ b64_json, output_format }) {
  return new Blob([Uint8Array.from(atob(b64_json), (letter) => letter.charCodeAt(0))], { type: `image/${output_format}` });
}

// Fetches with the key, and throws an ApiError unless the response is a success.
async function call(path, options) {
  const headers = hasKey() ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(throwConnectionError);
  if (response.ok) return response;
  // A proxy's own errors are not JSON.
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ? body.error : { message: `The server answered ${response.status}.` });
}

function throwConnectionError(error) {
  if (error.name === "AbortError") throw error;
  throw new ApiError({ message: "The server doesn't answer. Is it still running?" });
}
