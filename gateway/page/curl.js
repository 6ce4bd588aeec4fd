// Offers a request as a curl command for a POSIX shell. The command prints a link to each image.

import { hasKey, pathFor } from "./api.js";
import { $, empty } from "./dom.js";
import { linksToInputs } from "./files.js";

const quote = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

export async function copyAsCurl(fields) {
  const links = linksToInputs(fields);
  empty($("curl-files"));
  $("curl-files").append(...links);
  $("curl").value = asCurl(fields);
  $("curl-box").showModal();
  $("curl").select();
  // There is no clipboard on a page that came over plain HTTP from another machine.
  const isCopied = await navigator.clipboard?.writeText($("curl").value).then(() => true, () => false);
  const where = links.length ? " Save the files below, and run it in their folder." : "";
  $("curl-note").textContent = `${isCopied ? "Copied." : "Copy this command."}${where}`;
}

function asCurl(fields) {
  const words = [`curl -sS ${quote(new URL(pathFor(fields), document.baseURI))}`];
  if (hasKey()) words.push('-H "Authorization: Bearer $SDTRITON_API_KEY"');
  for (const [name, value] of Object.entries({ ...fields, response_format: "url" })) {
    // With -F, a prompt that starts with @ or < would send one of the user's files.
    if (value instanceof File) words.push(`-F ${quote(`${name}=@./${value.name}`)}`);
    else words.push(`--form-string ${quote(`${name}=${value}`)}`);
  }
  return words.join(" \\\n  ");
}
