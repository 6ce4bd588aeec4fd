// Progress and load, in words.

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function describeProgress(jobs, done, total) {
  const lead = jobs.find((job) => job.state !== "queued") ?? jobs.toSorted((a, b) => a.position - b.position)[0];
  const ready = total > 1 ? `${done} of ${total} done. ` : "";
  if (!lead) return `${ready}Waiting for room…`;
  const where = {
    queued: lead.position ? `Queued behind ${count(lead.position, "request")}` : "Starting",
    denoising: `Step ${lead.step} of ${lead.steps}`,
    finishing: "Finishing",
  }[lead.state];
  return `${ready}${where}, about ${Math.ceil(Math.max(...jobs.map((job) => job.seconds_left)))} s left`;
}

export function describeLoad({ ready, queued, backlog_seconds, replicas }) {
  if (!ready) return "The server is starting or stopping.";
  const loads = replicas.flatMap((replica) => Object.values(replica.pipelines ?? {})).map(({ load }) => load);
  const rate = Math.round(loads.reduce((sum, load) => sum + load.pictures_a_minute, 0));
  return [
    queued ? `${count(queued, "request")} in the queue, ${Math.ceil(backlog_seconds)} s of work` : "The server is idle",
    rate && `${count(rate, "picture")} a minute`,
    replicas.length > 1 && `${replicas.filter((each) => each.ready).length} of ${replicas.length} replicas ready`,
  ].filter(Boolean).join(" · ");
}
