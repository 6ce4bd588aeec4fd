// Puts the server's messages, a request's progress and the server's load into words.

export const pluralize = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// What the page calls a request's input images.
export const IMAGE_NAMES = {
  init_image: "photo",
  mask_image: "mask",
  reference_image_2: "second photo",
  reference_image_3: "third photo",
  reference_image_4: "fourth photo",
  control_image: "control image",
};

// Rewords an error or a warning of the server's, which is written for programmers.
export function inPlainWords(message) {
  const text = message
    .replace(/, raw, in base64.*/, "")
    .replace(/\b(?:an? )?(\w+_image(?:_\d)?)\b/g, (words, name) => (IMAGE_NAMES[name] ? `the ${IMAGE_NAMES[name]}` : words))
    .replace(/\bTriton\b/, "the server")
    .replace(/^loras has/, "you chose the LoRA")
    .replace(/^loras\b/, "the LoRAs")
    .replace(/^[a-z_]+ /, (name) => name.replaceAll("_", " "));
  return text.charAt(0).toUpperCase() + text.slice(1);
}

// Describes a request by the job that is furthest along. `jobs` holds the latest progress of each unfinished one.
export function describeProgress(jobs, done, total, secondsSoFar) {
  const lead = jobs.find((job) => job.state !== "queued") ?? jobs.toSorted((a, b) => a.position - b.position)[0];
  const stage = {
    queued: lead?.position ? `Queued behind ${pluralize(lead.position, "request")}` : "Starting",
    denoising: `Step ${lead?.step} of ${lead?.steps}`,
    finishing: "Finishing",
  }[lead?.state] ?? "Waiting for room";
  // A full server admits the images a few at a time, and says nothing of the rest. They will come at the same pace.
  const admitted = done + jobs.length;
  const secondsForAdmitted = Math.max(0, ...jobs.map((job) => job.seconds_left));
  const secondsForRest = ((total - admitted) * (secondsSoFar + secondsForAdmitted)) / admitted;
  const ready = total > 1 ? `${done} of ${total} done. ` : "";
  return `${ready}${stage}, about ${Math.ceil(secondsForAdmitted + secondsForRest)} s left`;
}

// Describes the body of /v1/status.
export function describeLoad({ ready, queued, backlog_seconds, replicas }) {
  if (!ready) return "The server is starting or stopping.";
  const loads = replicas.flatMap((replica) => Object.values(replica.pipelines ?? {})).map(({ load }) => load);
  const throughput = Math.round(loads.reduce((sum, load) => sum + load.pictures_a_minute, 0));
  const parts = [];
  if (queued) parts.push(`${pluralize(queued, "request")} in the queue, ${Math.ceil(backlog_seconds)} s of work`);
  else parts.push("The server is idle");
  if (throughput) parts.push(`${pluralize(throughput, "picture")} a minute`);
  if (replicas.length > 1) parts.push(`${replicas.filter((each) => each.ready).length} of ${replicas.length} replicas ready`);
  return parts.join(" · ");
}
