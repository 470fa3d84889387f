// What needs someone's attention, in all jobs and nodes.

import { element, keyed } from "./dom.js";
import { clock, count, duration, isSuspect, plain } from "./words.js";

const MOST_ALERTS = 8;
const LOSS_IS_NEWS_MICROS = 60e6;

const firstLine = (report) => plain(report).split("\n")[0];

function ofSuspect(rank, job) {
  const isStraggling = rank.state === "straggling";
  const deed = isStraggling ? `has kept the others waiting for ${duration(rank.awaited)}` : "does not answer";
  const where = rank.function ? `, in ${rank.function.name}` : "";
  return {
    key: [job.id, rank.group, rank.rank],
    state: rank.state,
    brief: `Rank ${rank.rank} of ${rank.group} ${isStraggling ? "is straggling" : "does not answer"}`,
    text: `Rank ${rank.rank} of ${rank.group}, on ${rank.node}, ${deed}${where}`,
  };
}

function ofJob(job, now) {
  const loss = job.failures.findLast((failure) => failure.lost && now - failure.time < LOSS_IS_NEWS_MICROS);
  const all = [
    job.unresponsive && { key: [job.id], state: "unresponsive", brief: "A driver does not answer", text: "The driver does not answer" },
    ...job.ranks.filter(isSuspect).map((rank) => ofSuspect(rank, job)),
    loss && {
      key: [job.id, "loss"],
      state: "waiting",
      brief: `Rank ${loss.lost.rank} of ${loss.lost.group} was lost`,
      text: `At ${clock(loss.time)}, ${firstLine(loss.report)}`,
    },
  ];
  return all.filter(Boolean).map((alert) => ({ ...alert, source: job.name }));
}

function ofFailedJob({ id, name, time, cause, failures }) {
  const last = failures.findLast((failure) => time - failure.time < LOSS_IS_NEWS_MICROS);
  const before = last ? `. ${duration(Math.max(0, time - last.time) / 1e6)} before: ${firstLine(last.report)}` : "";
  const text = `Failed at ${clock(time)}: ${cause}${before}`;
  return { key: [id], state: "failed", brief: `Failed: ${name}`, text, source: name };
}

const ofNode = ({ name, devices }) =>
  devices.filter((device) => device.fault).map(({ id, fault }) => ({ key: [name, id], state: "straggling", brief: "A GPU is faulty", text: fault, source: name }));

// The most urgent comes first.
export const findAlerts = ({ now, jobs, nodes }, failed) => [...jobs.flatMap((job) => ofJob(job, now)), ...failed.map(ofFailedJob), ...nodes.flatMap(ofNode)];

export function alertList(alerts) {
  const shown = alerts.slice(0, MOST_ALERTS).map(({ key, state, text, source }) => keyed(JSON.stringify(key), element("p", `alert ${state}`, text, element("small", "", source))));
  const more = alerts.length > MOST_ALERTS && element("p", "faint", `and ${count(alerts.length - MOST_ALERTS, "more alert")}`);
  return element("div", "alerts", shown, more);
}
