// The page's entry point. It connects the form, the gallery and the gateway.

import * as api from "./api.js";
import { copyAsCurl } from "./curl.js";
import { $ } from "./dom.js";
import { describeLoad, inPlainWords } from "./format.js";
import { Gallery } from "./gallery.js";
import { Inputs, showNotice } from "./inputs.js";
import { Progress } from "./progress.js";

const STATUS_POLL_MILLISECONDS = 2000;
const PREVIEWS_PER_IMAGE = 10;
const form = $("settings");
const inputs = new Inputs(showError);
const gallery = new Gallery({
  edit({ file }) {
    inputs.photo.set(file);
    form.elements.prompt.focus();
  },
  reuse(picture) {
    inputs.restore(picture);
    form.elements.prompt.focus();
  },
  copy: ({ fields }) => copyAsCurl(fields),
});
// The AbortController of the request that is running, if one is.
let running = null;
// The error that is on show, if one is.
let shownError = null;
// Whether the last status said that the server takes this key's requests.
let wasReady = false;
let statusCalls = 0;

function showError(error) {
  shownError = error;
  let text = error?.message ?? "";
  if (error instanceof api.ApiError) text = inPlainWords(text);
  // The server's messages for these name headers, flags and OpenAI's sizes.
  if (error?.code === "invalid_api_key") text = "The server needs its key. Enter it above.";
  if (["width", "height"].includes(error?.param)) text = `The model can't draw that size. ${$("size-limit").textContent}`;
  $("error").textContent = text;
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("cancel")) $("generate").focus();
  // `disabled` would take the keyboard's focus away.
  $("generate").setAttribute("aria-disabled", Boolean(running));
  $("cancel").disabled = $("bar").hidden = !running;
}

async function generate() {
  setRunning(new AbortController());
  showError(null);
  showNotice("");
  const request = await inputs.read();
  const progress = new Progress(Number(request.fields.n ?? 1));
  // This is the only time that the page scrolls, since later the user may be painting. On a phone the gallery is below.
  $("gallery-note").scrollIntoView({ block: "start" });
  try {
    const previews = inputs.settings.takes("previews") ? { previews: PREVIEWS_PER_IMAGE } : {};
    for await (const event of api.generate({ ...request.fields, ...previews }, running.signal)) {
      progress.update(event);
      if (event.type.endsWith(".completed")) await gallery.add(event, request);
    }
    if (progress.done < progress.total) throw new api.ApiError({ message: "The connection ended early. Try again." });
  } catch (error) {
    if (!running.signal.aborted) showError(error);
    showStatus();
  } finally {
    progress.end(running.signal.aborted);
    setRunning(null);
  }
}

async function showStatus() {
  const call = ++statusCalls;
  const status = await readStatus().catch((error) => ({ error }));
  // An answer that comes late may be about the key before this one.
  if (call !== statusCalls) return;
  const { error, ready, queued, replicas } = status;
  const needsKey = error?.code === "invalid_api_key";
  if (needsKey) $("load").textContent = api.hasKey() ? "That key is wrong." : "Enter the key.";
  else $("load").textContent = error ? inPlainWords(error.message) : describeLoad(status);
  $("load").classList.toggle("bad", Boolean(error));
  if (needsKey && $("key-form").hidden) {
    $("key-form").hidden = false;
    $("key").focus();
  }
  if (error && running) $("progress").textContent = "Waiting for the server…";
  const hasRecovered = ready && !wasReady && shownError instanceof api.ApiError;
  if (hasRecovered || (shownError?.code === "server_full" && queued === 0)) showError(null);
  wasReady = Boolean(ready);
  if (error) return;
  $("key-form").hidden = true;
  // The models are read from the status too, since polling /v1/models would fill the server's log.
  if (ready) inputs.settings.setModels(Object.assign({}, ...replicas.map((replica) => replica.pipelines)));
  if (shownError?.code === "model_not_found" && !inputs.settings.model) showError(null);
  inputs.update();
}

async function readStatus() {
  const [status, openapi] = await Promise.all([api.get("v1/status"), inputs.settings.hasSchema || api.get("openapi.json")]);
  if (!inputs.settings.hasSchema) inputs.settings.applySchema(openapi);
  return status;
}

async function pollStatus() {
  if (!document.hidden || !inputs.settings.model) await showStatus();
  setTimeout(pollStatus, STATUS_POLL_MILLISECONDS);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) generate();
});
// An error is about the inputs as they were.
document.addEventListener("input", () => showError(null));
document.addEventListener("click", ({ target }) => target.matches("button:not(#generate, #copy)") && showError(null));
// A hidden tab doesn't poll, so what it shows is old.
document.addEventListener("visibilitychange", () => document.hidden || showStatus());
// A field inside a closed section can't show what is wrong with it.
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
$("cancel").addEventListener("click", () => running?.abort());
$("copy").addEventListener("click", async () => copyAsCurl((await inputs.read()).fields));
$("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  api.setKey($("key").value.trim());
  await showStatus();
  if ($("key-form").hidden) form.elements.prompt.focus();
});
document.addEventListener("keydown", (event) => {
  if ($("curl-box").open) return;
  const isShortcut = event.ctrlKey || event.metaKey;
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && isShortcut) form.requestSubmit();
  // A text box has its own undo.
  if (event.key === "z" && isShortcut && !event.target.matches(":read-write")) inputs.photo.undo();
});

pollStatus();
