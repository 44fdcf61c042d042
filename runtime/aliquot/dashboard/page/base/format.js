// Numbers, times and lists, as they are written for people.

import { pulse } from "./pulse.js";

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
// A terminal's colours and movements, its links and titles, and its choice of character set.
const ESCAPE_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[()][0-~])/g;
const precise = new Intl.NumberFormat("en", { maximumFractionDigits: 4 });

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const number = (value) => precise.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joined = (parts, between = " · ") => parts.filter(Boolean).join(between);
export const percent = (part) => `${Math.round(part * 100)}%`;
export const sentence = (text) => text.replace(/^[a-z](?!\w*\()/, (first) => first.toUpperCase()).replace(/\.?$/, "."); // kill() keeps its case.
export const withoutColours = (text) => text.replace(ESCAPE_CODES, "");

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), BYTE_UNITS.length - 1);
  return `${Number((count / 1024 ** power).toFixed(1))} ${BYTE_UNITS[power]}`;
}

export const amount = (resource, value) => (resource.endsWith("memory") ? bytes(value) : number(value));

export const amounts = (resources) =>
  joined(Object.entries(resources).map(([name, value]) => `${amount(name, value)} ${name.replace("gpu_memory", "GPU memory")}`), ", ");

/** An id is an index or a UUID, and the start of a UUID is enough to find it in nvidia-smi. */
export const gpuName = (id) => (/^(GPU|MIG)-/.test(id) ? id.slice(0, 12) : `GPU ${id}`);

export const shares = (gpus) => joined(Object.entries(gpus).map(([id, share]) => `${share} of ${gpuName(id)}`), ", ");

export const precedence = ({ priority, preemptible, preemptions }) =>
  joined([priority, preemptible && "preemptible", preemptions && `preempted ${counted(preemptions, "time")}`], ", ");

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 2) return `${Math.max(Math.floor(seconds), 0)} s`;
  if (minutes < 120) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${Math.floor(minutes / 1440)} days`;
}

/** With the date, unless it is today's. */
export function clock(seconds) {
  const time = new Date(seconds * 1000);
  const date = time.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return time.toLocaleString("en", { ...date, hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
}

/** An age would be wrong as soon as the page is not live. */
export const moment = (seconds) => joined([clock(seconds), pulse.condition === "live" && `${duration(pulse.now - seconds)} ago`]);
