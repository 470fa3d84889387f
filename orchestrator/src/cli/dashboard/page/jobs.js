// The cards of running and failed jobs.

import { element, keyed, withAttributes } from "./dom.js";
import { plots } from "./plots.js";
import { timeline } from "./timeline.js";
import { clock, count, duration, figure, isSuspect, plain, size, waitingFor } from "./words.js";

const STATES = ["idle", "running", "waiting", "straggling", "unresponsive", "starting", "stopped"];

// The output that was last drawn, and the number that its first line was given.
let drawn = { lines: [], first: 0 };

// Numbers the lines as before, so that each keeps its element while it moves up. The last may have been unfinished.
function numberOfFirst(lines) {
  const ended = drawn.lines.slice(0, -1);
  const gone = ended.findIndex((_, start) => ended.slice(start).every((line, at) => line === lines[at]));
  drawn = { lines, first: drawn.first + (gone < 0 ? ended.length : gone) };
  return drawn.first;
}

function output(lines) {
  if (!lines?.length) return element("p", "faint", lines ? "It has printed nothing." : "Its output is not known yet.");
  const first = numberOfFirst(lines);
  return element("pre", "output", element("div", "", lines.map((line, at) => keyed(first + at, element("div", "", plain(line))))));
}

function stackOf(job, rank, stack) {
  if (stack?.job !== job.id || stack.group !== rank.group || stack.rank !== rank.rank) return false;
  const heading = element("h3", "", `Stack of rank ${rank.rank} at ${clock(stack.time)}, innermost first`);
  return keyed("stack", element("div", "stack", heading, element("pre", "", stack.lines.join("\n") || "Its driver does not answer.")));
}

function details(rank, metrics, stack) {
  const { function: running, collective, call } = rank;
  const waits = [collective, call].filter(Boolean).map((wait) => `${waitingFor(wait, ` of ${wait.group}`)}, for ${duration(wait.seconds)}`);
  const facts = [
    ["Node", [rank.node, ...rank.devices].join(", ")],
    ["Process", rank.pid && `pid ${rank.pid}`],
    ["Memory", rank.memory && `${size(rank.memory)}, with its children`],
    ["Restarts", String(rank.restarts)],
    ["Calls", `${rank.queue} running or queued`],
    ["Function", running && `${running.name}, for ${duration(running.seconds)}`],
    ["Waits", waits.join("; ")],
  ];
  const own = metrics.filter(({ group, latest }) => group === rank.group && rank.rank in latest).map(({ name, latest }) => [name, figure(latest[rank.rank])]);
  const list = (pairs) => element("dl", "", pairs.filter(([, value]) => value).map(([name, value]) => keyed(name, element("div", "", element("dt", "", name), element("dd", "", value)))));
  const heading = element("h4", "", `Rank ${rank.rank} of ${rank.group} `, element("span", `chip ${rank.state}`, rank.state));
  const close = withAttributes(element("button", "action", "Close"), { "data-close": "", tabindex: -1 });
  return element("div", "details", close, heading, list(facts), own.length > 0 && list(own), stack, element("h3", "", "Latest output"), output(rank.output));
}

function grid(job, group, ranks, chosen, stack) {
  const open = chosen?.job === job.id && chosen.group === group && ranks.find((rank) => rank.rank === chosen.rank);
  const cell = (rank) => {
    const restarts = rank.restarts > 0 && element("sup", "restarts", `↻${rank.restarts}`);
    const label = `Rank ${rank.rank}: ${rank.state}${restarts ? `, ${count(rank.restarts, "restart")}` : ""}`;
    const attributes = { title: label, "aria-label": label, "aria-expanded": rank === open, "data-rank": JSON.stringify({ job: job.id, group, rank: rank.rank }) };
    return keyed(rank.rank, withAttributes(element("button", `cell ${rank.state}`, String(rank.rank), restarts), attributes));
  };
  const below = open ? details(open, job.metrics, stackOf(job, open, stack)) : ranks.filter(isSuspect).map((rank) => stackOf(job, rank, stack));
  return keyed(`group ${group}`, element("div", "ranks", element("h3", "", group), element("div", "grid", ranks.map(cell)), below));
}

function failureList(failures) {
  const entry = ({ time, report }) => keyed(time, element("pre", "failure", `${clock(time)}  ${plain(report)}`));
  return failures.length > 0 && element("div", "failures", element("h3", "", "Failures, latest first"), failures.toReversed().map(entry));
}

export function jobCard(job, now, chosen, stack) {
  const holdings = job.groups.map(({ name, ranks }) => `${name} (${count(ranks, "rank")})`).join(", ");
  const silence = `Its driver does not answer. It may be suspended, as by Ctrl-Z or a debugger.${holdings && ` It still holds ${holdings}.`}`;
  const card = element(
    "section",
    "job",
    element("h2", "", job.ending ? `${job.name}, ending` : job.name),
    job.unresponsive && element("p", "notice unresponsive", silence),
    job.waiting.map((why) => element("p", "alert waiting", `Waiting for ${why}`)),
    job.published.length > 0 && element("p", "faint", `Published: ${job.published.join(", ")}`),
    [...Map.groupBy(job.ranks, (rank) => rank.group)].map(([group, ranks]) => grid(job, group, ranks, chosen, stack)),
    job.ranks.length > 0 && element("p", "legend", STATES.map((state) => element("span", `chip ${state}`, state))),
    plots(job),
    timeline(job, now),
    failureList(job.failures),
  );
  return keyed(job.id, card);
}

export function failedCard(job) {
  const dismiss = withAttributes(element("button", "action", "Dismiss"), { "data-dismiss": job.id });
  const cause = element("p", "notice failed", `Failed at ${clock(job.time)}: ${job.cause}.`);
  return keyed(job.id, element("section", "job ended", dismiss, element("h2", "", job.name), cause, plots(job), failureList(job.failures)));
}

export function noJob() {
  const way = (words, command) => element("li", "", words, element("code", "", command));
  const ways = [
    way("Start any Rankwise program on this machine, or run a script: ", "rankwise run --nproc-per-node 2 train.py"),
    way("For a standing cluster, or a job whose node 0 is elsewhere: ", "rankwise dashboard --head HOST:PORT"),
  ];
  return element("section", "empty", element("h2", "", "No job is running."), element("ul", "", ways));
}
