// The nodes and their devices.

import { element, titled } from "./dom.js";
import { size } from "./words.js";

const row = (tag, cells) => element("tr", "", cells.map((cell) => element(tag, "", cell)));

function device({ kind, id, job: owner, fault }) {
  const state = fault ? "straggling" : owner ? "running" : "idle";
  return titled(element("span", `chip ${state}`, `${kind.toUpperCase()} ${id}`), fault ?? (owner ? `Reserved by ${owner}` : "Free"));
}

function gpus(nodes) {
  const isKnown = ({ usage, fault }) => fault || Object.values(usage).some((figure) => figure !== null);
  const shown = (figure, words) => (figure === null ? "" : words(figure));
  const cells = ({ memory_used: used, memory_total: total, utilization, temperature }) => [
    shown(used, () => `${size(used)} of ${size(total ?? 0)}`),
    shown(utilization, (percent) => `${percent}%`),
    shown(temperature, (degrees) => `${degrees} °C`),
  ];
  const rows = nodes.flatMap((node) => node.devices.filter(isKnown).map((one) => row("td", [node.name, device(one), ...cells(one.usage)])));
  const table = element("table", "", row("th", ["Node", "GPU", "Memory", "Utilization", "Temperature"]), rows);
  return [
    ...(rows.length ? [element("h3", "", "GPUs"), element("div", "scroll", table)] : []),
    ...nodes.flatMap((node) => node.left_out.map((why) => element("p", "alert waiting", `On ${node.name}, ${why}`))),
  ];
}

export function machines(nodes) {
  const rows = nodes.map((node) =>
    row("td", [node.name, node.address, node.devices.length ? node.devices.map(device) : "none", `${node.free_cores} of ${node.cores}`, `${size(node.free_memory)} of ${size(node.memory)}`]),
  );
  const table = element("table", "", row("th", ["Node", "Address", "Devices (blue is reserved)", "Unreserved cores", "Unreserved memory"]), rows);
  return element("section", "nodes", element("h2", "", "Nodes"), element("div", "scroll", table), gpus(nodes));
}
