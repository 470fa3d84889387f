// Figures and states, in words.

export const size = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(0)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(0)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// From microseconds since 1970. The day is named unless it is today.
export function clock(micros) {
  const moment = new Date(micros / 1e3);
  return moment.toDateString() === new Date().toDateString() ? moment.toLocaleTimeString() : moment.toLocaleString();
}

export function figure(value) {
  if (!Number.isFinite(value)) return "not finite";
  const magnitude = Math.abs(value);
  if (value !== 0 && (magnitude < 1e-3 || magnitude >= 1e9)) return value.toExponential(2);
  return magnitude >= 1e4 ? value.toFixed(0) : String(Number(value.toPrecision(4)));
}

export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Without what a terminal would take for colours, links and movements.
export const plain = (text) => text.replace(/\x1b(\[[0-?]*[ -/]*[@-~]?|\][^\x07\x1b\n]*(\x07|\x1b\\)?|[ -/]*[0-~]?)|[\x00-\x08\x0b-\x1f\x7f]/g, "");

export const isSuspect = (rank) => rank.state === "straggling" || rank.state === "unresponsive";

export const waitingFor = (wait, group = "") => (wait.inside_nccl ? `waiting in ${wait.name}` : `waiting for rank ${wait.rank}${group} in ${wait.name}`);
