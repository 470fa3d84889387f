// Asks the server once a second, and shows the last answer for what it is: current or stale.

import { alertList, findAlerts } from "./alerts.js";
import { updateChildren } from "./dom.js";
import { failedCard, jobCard, noJob } from "./jobs.js";
import { machines } from "./nodes.js";
import { clock, isSuspect, plain } from "./words.js";

const ASK_EVERY_MS = 1000;
const FIRST_STACK_PAUSE_MS = 4000;
const STALE_AFTER_MS = 4500;
const GIVE_UP_AFTER_MS = 15000;
// Requests overlap, so that one slow driver does not hold up the rest. A browser has six connections to a server.
const MOST_REQUESTS = 5;

const state = {
  status: null,
  failed: [],
  // When the last good answer came, by this browser's clock.
  updated: null,
  // Why the latest request failed, if it did.
  error: null,
  // The rank whose details are open.
  chosen: null,
  // The latest look at one rank's stack: whose it is, its time and its lines.
  stack: null,
  dismissed: new Set(JSON.parse(localStorage.getItem("dismissed") ?? "[]")),
};

// When each request that is under way was sent, by its number.
const requests = new Map();
let [lastSent, lastAnswered] = [0, 0];
let alerts = [];
let stackRequest = { isUnderWay: false, rank: null, next: 0, pause: 0 };

async function get(path, query, patience = GIVE_UP_AFTER_MS) {
  // From the origin, since fetch refuses an address that has a password in it.
  const address = new URL(`${path}?${new URLSearchParams(query ?? {})}`, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(patience) }).catch(() => {
    throw new Error("the dashboard's server does not answer");
  });
  if (!response.ok) throw new Error(plain(await response.text()));
  return response.json();
}

function showFreshness() {
  const now = Date.now();
  // A hidden tab asks seldom, so old figures alone do not show that anything is wrong.
  const isWaiting = [...requests.values()].some((sent) => now - sent > (state.updated ? 500 : STALE_AFTER_MS));
  const isStale = state.error !== null || (isWaiting && now - state.updated > STALE_AFTER_MS);
  const age = state.updated ? `Stale: these figures are from ${clock(state.updated * 1e3)}` : "No figures yet";
  const fresh = state.updated ? `Updated ${clock(state.updated * 1e3)}` : "Loading…";
  const text = isStale ? `${age}; ${state.error ?? "no answer has come since"}` : fresh;
  updateChildren(document.getElementById("connection"), [new Text(text)]);
  document.body.classList.toggle("stale", isStale);
  const brief = alerts.length > 0 && `(${alerts.length}) ${alerts[0].brief}`;
  document.title = [isStale && "Stale", brief, "Rankwise"].filter(Boolean).join(" · ");
}

function draw() {
  const hasFailed = (job) => state.failed.some(({ id }) => id === job.id);
  const { now, nodes, jobs: all } = state.status ?? { nodes: [], jobs: [] };
  const jobs = all.filter((job) => !hasFailed(job));
  const failed = state.failed.filter(({ id }) => !state.dismissed.has(id)).toReversed();
  alerts = findAlerts({ now, jobs, nodes }, failed);
  const parts = [
    alertList(alerts),
    ...jobs.map((job) => jobCard(job, now, state.chosen, state.stack)),
    ...failed.map(failedCard),
    state.status && state.error === null && jobs.length === 0 && noJob(),
    nodes.length > 0 && machines(nodes),
  ];
  updateChildren(document.querySelector("main"), parts.filter(Boolean));
  showFreshness();
}

// Only those that the page lacks come whole.
async function getFailedJobs() {
  const had = state.failed;
  const { ids, jobs } = await get("failed.json", { known: [...had.map(({ id }) => id), ...state.dismissed] });
  return ids.map((id) => [...jobs, ...had].find((job) => job.id === id)).filter(Boolean);
}

// The chosen rank, or else the first that is stuck.
function rankToLookAt() {
  const stuck = (job) => job.ranks.filter(isSuspect).map(({ group, rank }) => ({ job: job.id, group, rank }));
  return state.chosen ?? state.status?.jobs.flatMap(stuck)[0] ?? null;
}

// One at a time, and ever more seldom, since a look makes the timeout of a rank's socket begin anew.
async function refreshStack() {
  const rank = rankToLookAt();
  const isSame = JSON.stringify(rank) === JSON.stringify(stackRequest.rank);
  if (!isSame) state.stack = null;
  if (stackRequest.isUnderWay || (isSame && Date.now() < stackRequest.next)) return;
  const pause = isSame ? 2 * stackRequest.pause : FIRST_STACK_PAUSE_MS;
  stackRequest = { isUnderWay: rank !== null, rank, next: Infinity, pause };
  if (!rank) return;
  const look = await get("stack.json", rank, 2 * GIVE_UP_AFTER_MS).catch((error) => ({ time: Date.now() * 1e3, lines: [error.message] }));
  stackRequest = { isUnderWay: false, rank, next: Date.now() + pause, pause };
  state.stack = { ...rank, ...look };
}

async function refresh() {
  if (requests.size >= MOST_REQUESTS) return;
  const number = ++lastSent;
  requests.set(number, Date.now());
  const answer = await get("status.json", state.chosen).then(
    (status) => ({ status, updated: Date.now(), error: null }),
    (error) => ({ error: error.message }),
  );
  const failed = await getFailedJobs().catch(() => state.failed);
  requests.delete(number);
  if (number < lastAnswered) return;
  lastAnswered = number;
  const drawn = state.updated;
  Object.assign(state, answer, { failed });
  refreshStack();
  try {
    draw();
  } catch (error) {
    Object.assign(state, { updated: drawn, error: `this browser cannot draw the page: ${error.message}` });
  }
}

function choose(rank) {
  if (JSON.stringify(rank) === JSON.stringify(state.chosen)) return;
  state.chosen = rank;
  draw();
  refresh();
}

function dismiss(id) {
  state.dismissed = new Set([...state.dismissed, id].slice(-100));
  localStorage.setItem("dismissed", JSON.stringify([...state.dismissed]));
  draw();
}

document.addEventListener("click", ({ target }) => {
  const pressed = target.closest("button")?.dataset ?? {};
  if (pressed.rank) choose(JSON.parse(pressed.rank));
  if (pressed.dismiss) dismiss(pressed.dismiss);
  if ("close" in pressed) choose(null);
});
document.addEventListener("focusin", ({ target }) => {
  // By the keyboard only. Under a mouse button, moving the cells would lose the click.
  if (target.dataset.rank && target.matches(":focus-visible")) choose(JSON.parse(target.dataset.rank));
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && choose(null));
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, ASK_EVERY_MS);
setInterval(showFreshness, 100);
refresh();
