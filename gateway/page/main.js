// The page's entry point. It connects the form, the gallery and the gateway.

import * as api from "./api.js";
import { asCurl } from "./curl.js";
import { describeLoad, describeProgress, pluralize } from "./format.js";
import { addImage } from "./gallery.js";
import { InitImage } from "./init_image.js";
import { Settings } from "./settings.js";

const LOAD_POLL_MILLISECONDS = 2000;
const $ = (id) => document.getElementById(id);
const form = $("settings");
const settings = new Settings(form);
const initImage = new InitImage(updateSettings);
const cardActions = {
  onEdit(file) {
    initImage.set(file);
    form.elements.prompt.focus();
  },
  onSeed(seed) {
    form.elements.seed.value = seed;
    form.elements.seed.focus();
  },
  onCopy: copyAsCurl,
};
// The AbortController of the request that is running, if one is.
let running = null;

function updateSettings() {
  settings.update({ hasInitImage: Boolean(initImage.file), hasMask: Boolean(initImage.file) && !initImage.mask.isEmpty });
}

async function readRequest() {
  const fields = { ...settings.fields, ...(await initImage.fields()) };
  return { path: `v1/images/${initImage.file ? "edits" : "generations"}`, fields };
}

// Returns the request that generates just this image again. A seed that the user typed may be too large for a Number.
function requestForImage({ path, fields: { n, ...fields } }, { index, info }) {
  const seed = fields.seed ? BigInt(fields.seed) + BigInt(index) : info.seed;
  return { path, fields: { ...fields, seed: String(seed) } };
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("cancel")) $("generate").focus();
  // `disabled` would take the keyboard's focus away.
  $("generate").setAttribute("aria-disabled", Boolean(running));
  $("cancel").disabled = $("bar").hidden = !running;
  $("bar").removeAttribute("value");
}

async function generate() {
  setRunning(new AbortController());
  $("error").textContent = "";
  $("progress").textContent = "Sending…";
  try {
    const request = await readRequest();
    const total = Number(request.fields.n ?? 1);
    const jobs = new Map();
    let done = 0;
    for await (const event of api.generate(request, running.signal)) {
      if (event.type.endsWith(".completed")) {
        jobs.delete(event.index);
        done += 1;
        addImage(event, requestForImage(request, event), cardActions);
      } else {
        jobs.set(event.index, event);
      }
      $("bar").value = [...jobs.values()].reduce((sum, job) => sum + job.step / (job.steps || 1), done) / total;
      $("progress").textContent = describeProgress([...jobs.values()], done, total);
    }
    if (done < total) throw new Error("The connection ended early. Try again.");
    $("progress").textContent = `Made ${pluralize(done, "picture")}.`;
    // On a phone the gallery is below the form.
    $("gallery").firstElementChild.scrollIntoView({ block: matchMedia("(max-width: 50rem)").matches ? "start" : "nearest" });
  } catch (error) {
    const isCancelled = error.name === "AbortError";
    $("progress").textContent = isCancelled ? "Cancelled." : "";
    if (!isCancelled) $("error").textContent = error.message;
  } finally {
    setRunning(null);
  }
}

async function copyAsCurl(request) {
  const files = Object.values(request.fields).filter((value) => value instanceof File).map((file) => file.name);
  $("curl").value = asCurl(request, api.hasKey());
  $("curl-box").hidden = false;
  $("curl").focus();
  $("curl").select();
  // There is no clipboard on a page that came over plain HTTP from another machine.
  const isCopied = await navigator.clipboard?.writeText($("curl").value).then(() => true, () => false);
  const where = files.length ? ` Run it in the folder that holds ${files.join(" and ")}.` : "";
  $("curl-note").textContent = `${isCopied ? "Copied." : "Copy this command."}${where}`;
}

async function showLoad() {
  try {
    const status = await api.get("v1/status");
    $("load").textContent = describeLoad(status);
    $("key-form").hidden = true;
    // The models are read from the status too, since polling /v1/models would fill the server's log.
    const pipelines = Object.assign({}, ...status.replicas.map((replica) => replica.pipelines));
    if (status.ready) settings.setModels(Object.entries(pipelines).map(([id, details]) => ({ id, details })));
    updateSettings();
  } catch (error) {
    const needsKey = error.status === 401;
    if (needsKey) $("load").textContent = api.hasKey() ? "That key is wrong." : "Enter the key.";
    else $("load").textContent = error.message;
    if (needsKey && $("key-form").hidden) {
      $("key-form").hidden = false;
      $("key").focus();
    }
  }
}

async function pollLoad() {
  if (!document.hidden || !settings.hasModels) await showLoad();
  setTimeout(pollLoad, LOAD_POLL_MILLISECONDS);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) generate();
});
// A field inside a closed section can't show what is wrong with it.
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
form.elements.model.addEventListener("change", updateSettings);
$("cancel").addEventListener("click", () => running?.abort());
$("copy").addEventListener("click", async () => copyAsCurl(await readRequest()));
$("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  api.setKey($("key").value.trim());
  await showLoad();
  if ($("key-form").hidden) form.elements.prompt.focus();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});

pollLoad();
settings.applySchema(await api.get("openapi.json"));
