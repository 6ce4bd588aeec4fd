// The page's calls to the gateway.

const KEY = "sdtriton-key";

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export async function get(path) {
  return (await call(path)).json();
}

// Yields the events of a request's stream. Aborting it hangs up, which cancels its jobs.
export async function* draw({ path, fields }, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, stream: true, progress: true })) body.append(name, value);
  const reader = (await call(path, { method: "POST", body, signal })).body.getReader();
  const decoder = new TextDecoder();
  let text = "";
  for (let chunk; !(chunk = await reader.read().catch(lostConnection)).done; ) {
    const lines = (text + decoder.decode(chunk.value, { stream: true })).split("\n");
    text = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message);
      yield event;
    }
  }
}

async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(lostConnection);
  if (response.ok) return response;
  // A proxy's own errors are not JSON.
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

function lostConnection(error) {
  throw error.name === "AbortError" ? error : new ApiError("The server doesn't answer. Is it still running?");
}
