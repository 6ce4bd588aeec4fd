import * as api from "./api.js";
import { asCurl } from "./curl.js";
import { addPicture } from "./gallery.js";
import { Photo } from "./init_image.js";
import { Settings } from "./settings.js";
import { count, describeLoad, describeProgress } from "./format.js";

const LOAD_MILLISECONDS = 2000;
const $ = (id) => document.getElementById(id);
const form = $("settings");
const settings = new Settings(form);
const photo = new Photo(fitSettings);
const cardActions = {
  onEdit(file) {
    photo.set(file);
    form.elements.prompt.focus();
  },
  onSeed(seed) {
    form.elements.seed.value = seed;
    form.elements.seed.focus();
  },
  onCopy: copyAsCurl,
};
let running = null;

function fitSettings() {
  settings.fit({ hasPhoto: Boolean(photo.file), hasMask: Boolean(photo.file) && !photo.mask.isEmpty });
}

async function readRequest() {
  const fields = { ...settings.fields, ...(await photo.fields()) };
  return { path: `v1/images/${photo.file ? "edits" : "generations"}`, fields };
}

// The request that makes just this picture again. A seed that the user typed may be too large for a Number.
function requestOf({ path, fields: { n, ...fields } }, { index, info }) {
  return { path, fields: { ...fields, seed: String(fields.seed ? BigInt(fields.seed) + BigInt(index) : info.seed) } };
}

function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === $("cancel")) $("generate").focus();
  // Not `disabled`, which would take the keyboard's focus away.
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
    for await (const event of api.draw(request, running.signal)) {
      if (event.type.endsWith(".completed")) {
        jobs.delete(event.index);
        done += 1;
        addPicture(event, requestOf(request, event), cardActions);
      } else {
        jobs.set(event.index, event);
      }
      $("bar").value = [...jobs.values()].reduce((sum, job) => sum + job.step / (job.steps || 1), done) / total;
      $("progress").textContent = describeProgress([...jobs.values()], done, total);
    }
    if (done < total) throw new Error("The connection ended early. Try again.");
    $("progress").textContent = `Made ${count(done, "picture")}.`;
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
    if (status.ready) settings.setModels((await api.get("v1/models")).data);
    fitSettings();
  } catch (error) {
    const needsKey = error.status === 401;
    $("load").textContent = !needsKey ? error.message : api.hasKey() ? "That key is wrong." : "Enter the key.";
    if (needsKey && $("key-form").hidden) {
      $("key-form").hidden = false;
      $("key").focus();
    }
  }
}

async function keepShowingLoad() {
  if (!document.hidden || !settings.hasModels) await showLoad();
  setTimeout(keepShowingLoad, LOAD_MILLISECONDS);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) generate();
});
// A field inside a closed section can't show what is wrong with it.
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
form.elements.model.addEventListener("change", fitSettings);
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

keepShowingLoad();
settings.describe(await api.get("openapi.json"));
