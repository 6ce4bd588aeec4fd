// Writes a request as a curl command for a POSIX shell. The command prints a link to each image.

const quote = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

export function asCurl({ path, fields }, withKey) {
  const words = [`curl -sS ${quote(new URL(path, document.baseURI))}`];
  if (withKey) words.push('-H "Authorization: Bearer $SDTRITON_API_KEY"');
  for (const [name, value] of Object.entries({ ...fields, response_format: "url" })) {
    // With -F, a prompt that starts with @ or < would send one of the user's files.
    if (value instanceof File) words.push(`-F ${quote(`${name}=@"./${value.name.replace(/["\\]/g, "\\$&")}"`)}`);
    else words.push(`--form-string ${quote(`${name}=${value}`)}`);
  }
  return words.join(" \\\n  ");
}
