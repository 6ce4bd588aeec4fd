// The page's calls to the gateway.

const STORAGE_KEY = "sdtriton-key";

// A failed call. `status` is the HTTP status, if the response had one.
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(STORAGE_KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(STORAGE_KEY, key);

export async function get(path) {
  return (await call(path)).json();
}

// Sends a request for images, and yields its server-sent events. Aborting it disconnects, which cancels its jobs.
export async function* generate({ path, fields }, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, stream: true, progress: true })) body.append(name, value);
  const reader = (await call(path, { method: "POST", body, signal })).body.getReader();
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
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message);
      yield event;
    }
  }
}

// Fetches with the key, and throws an ApiError unless the response is a success.
async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(STORAGE_KEY)}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(throwConnectionError);
  if (response.ok) return response;
  // A proxy's own errors are not JSON.
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

function throwConnectionError(error) {
  if (error.name === "AbortError") throw error;
  throw new ApiError("The server doesn't answer. Is it still running?");
}
