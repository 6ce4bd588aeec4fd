// Formats a request's progress and the server's load as text.

export const pluralize = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Describes a request by the job that is furthest along. `jobs` holds the latest progress of each unfinished one.
export function describeProgress(jobs, done, total) {
  const lead = jobs.find((job) => job.state !== "queued") ?? jobs.toSorted((a, b) => a.position - b.position)[0];
  const ready = total > 1 ? `${done} of ${total} done. ` : "";
  if (!lead) return `${ready}Waiting for room…`;
  const stage = {
    queued: lead.position ? `Queued behind ${pluralize(lead.position, "request")}` : "Starting",
    denoising: `Step ${lead.step} of ${lead.steps}`,
    finishing: "Finishing",
  }[lead.state];
  return `${ready}${stage}, about ${Math.ceil(Math.max(...jobs.map((job) => job.seconds_left)))} s left`;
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
