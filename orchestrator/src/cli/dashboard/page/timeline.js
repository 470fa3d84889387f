// The last seconds of each rank's calls and collectives.

import { element, keyed, titled } from "./dom.js";
import { clock, duration, isSuspect, waitingFor } from "./words.js";

const WINDOW_MICROS = 20e6;
const MOST_LANES = 48;
const NARROWEST_BAR_PIXELS = 6;

// Neighbours that would each be too narrow to see become one span.
function joinNarrow(spans, grain) {
  const joined = [];
  for (const span of spans) {
    const last = joined.at(-1);
    const isNarrow = span.length < grain;
    if (isNarrow && last?.isNarrow && span.start < last.start + last.length + grain) {
      const length = Math.max(last.length, span.start + span.length - last.start);
      Object.assign(last, { name: span.name, length, count: last.count + span.count });
    } else {
      joined.push({ ...span, isNarrow });
    }
  }
  return joined;
}

function lane(rank, losses, now, grain) {
  const percent = (moment) => Math.max(0, 100 - (100 * (now - moment)) / WINDOW_MICROS);
  const bar = (key, state, name, start, length) => {
    const [from, to] = [start, start + length].map(percent);
    const made = titled(element("div", `bar ${state}`, length > 7 * grain && name), `${name}: ${duration(length / 1e6)}`);
    Object.assign(made.style, { left: `${from}%`, width: `${to - from}%` });
    return to > 0 && keyed(key, made);
  };
  const past = (state) => (span) => bar(`${state} ${span.start}`, state, span.count > 1 ? `${span.name} ×${span.count}` : span.name, span.start, span.length);
  const present = (key, state, name, { seconds }) => bar(key, state, name, now - seconds * 1e6, seconds * 1e6);
  const mark = ({ time, lost }) => {
    const isOwn = lost.rank === rank.rank;
    const made = titled(element("div", "mark", "✕"), `Rank ${lost.rank} was lost at ${clock(time)}`);
    made.style.left = `${percent(time)}%`;
    return isOwn && percent(time) > 0 && keyed(`lost ${time}`, made);
  };
  const { function: running, collective, call } = rank;
  const bars = [
    ...joinNarrow(rank.recent.filter((span) => span.kind !== "collective"), grain).map(past("running")),
    running && present("function", isSuspect(rank) ? rank.state : "running", running.name, running),
    // A quick collective, or a run of them, is no wait, and would hide the calls that it is in.
    ...rank.recent.filter((span) => span.kind === "collective" && span.count === 1 && span.length >= grain / 2).map(past("waiting")),
    call && present("call", "waiting", waitingFor(call, ` of ${call.group}`), call),
    collective && present("collective", "waiting", waitingFor(collective), collective),
    rank.state === "unresponsive" && bar("silence", rank.state, "no answer", now - WINDOW_MICROS / 4, WINDOW_MICROS / 4),
    ...losses.map(mark),
  ];
  const label = element("span", "label", titled(element("span", "group", rank.group), rank.group), element("b", "", String(rank.rank)));
  return keyed(`${rank.rank} ${rank.group}`, element("div", isSuspect(rank) ? "lane suspect" : "lane", label, element("div", "track", bars)));
}

export function timeline({ ranks, failures }, now) {
  const lossesIn = Map.groupBy(failures.filter((failure) => failure.lost && now - failure.time < WINDOW_MICROS), (failure) => failure.lost.group);
  const wasLost = (rank) => lossesIn.get(rank.group)?.some(({ lost }) => lost.rank === rank.rank);
  const live = ranks.filter((rank) => rank.state !== "stopped" || lossesIn.has(rank.group));
  const shown = new Set([...new Set([...live.filter(isSuspect), ...live.filter(wasLost), ...live])].slice(0, MOST_LANES));
  const grain = (WINDOW_MICROS * NARROWEST_BAR_PIXELS) / (0.75 * document.body.clientWidth);
  const lanes = live.filter((rank) => shown.has(rank)).map((rank) => lane(rank, lossesIn.get(rank.group) ?? [], now, grain));
  const scale = element("div", "scale", ["20 s ago", "10 s ago", "now"].map((text) => element("span", "", text)));
  const heading = shown.size < live.length ? `Timeline, of ${shown.size} of ${live.length} ranks` : "Timeline";
  return lanes.length > 0 && element("div", "timeline", element("h3", "", heading), lanes, element("div", "lane", element("span", ""), scale));
}
