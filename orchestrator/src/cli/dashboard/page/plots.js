// A job's own numbers over time: the mean of all ranks, in a band from the least value to the greatest.

import { drawing, element, keyed, titled } from "./dom.js";
import { clock, figure } from "./words.js";

function plot({ group, name, mean, history }, failures) {
  const finite = history.filter((point) => [point.mean, point.min, point.max].every(Number.isFinite));
  const [low, high] = [Math.min(...finite.map((point) => point.min)), Math.max(...finite.map((point) => point.max))];
  const [first, last] = [history[0].time, history.at(-1).time];
  const x = (time) => (last > first ? (100 * (time - first)) / (last - first) : 100).toFixed(2);
  const y = (value) => (high > low ? 100 - 100 * ((value / 2 - low / 2) / (high / 2 - low / 2)) : 50).toFixed(2);
  const through = (points, field) => points.map((point) => `${x(point.time)},${y(point[field])}`).join(" ");
  const upright = (kind, time, why) => drawing("line", { class: kind, x1: x(time), x2: x(time), y1: 0, y2: 100 }, drawing("title", {}, `${why} at ${clock(time)}`));
  const losses = failures.filter(({ lost, time }) => lost?.group === group && first <= time && time <= last);
  const lines = [
    drawing("polygon", { class: "band", points: `${through(finite, "max")} ${through(finite.toReversed(), "min")}` }),
    drawing("polyline", { class: "mean", points: through(finite, "mean") }),
    drawing("polyline", { class: "last", points: through([...finite.slice(-1), ...finite.slice(-1)], "mean") }),
    ...history.filter((point) => !finite.includes(point)).map(({ time }) => upright("not-finite", time, "Not finite")),
    ...losses.map(({ time, lost }) => upright("loss", time, `Rank ${lost.rank} was lost`)),
  ];
  const value = titled(element("b", mean === null ? "not-finite" : "", figure(mean)), "The mean of the ranks' latest values");
  const range = finite.length ? [high, low].map(figure) : [];
  return keyed(
    JSON.stringify([group, name]),
    element(
      "figure",
      "plot",
      element("figcaption", "", element("span", "", name, element("small", "", group)), value),
      element("div", "range", range.map((text) => element("span", "", text))),
      drawing("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${name} over time` }, lines),
      element("div", "scale", [first, last].map((time) => element("span", "", clock(time)))),
    ),
  );
}

export function plots({ metrics, failures }) {
  const all = metrics.filter((metric) => metric.history).map((metric) => plot(metric, failures));
  return all.length > 0 && element("div", "metrics", element("h3", "", "Metrics"), element("div", "plots", all));
}
