// Numbers, times and the service's own names, as people read them. Each function passes a missing value through.

const given = (format) => (value) => (value == null ? null : format(value));
const number = (options) => given((value) => value.toLocaleString("en", options));

export const count = number({ maximumFractionDigits: 0 });
export const percent = number({ style: "percent", minimumFractionDigits: 1, maximumFractionDigits: 1 });
export const roundPercent = number({ style: "percent", maximumFractionDigits: 1 });
export const decimal = given((value) => (value < 1000 ? number({ maximumSignificantDigits: 3 })(value) : count(value)));
export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** A price in the settings names no currency, so neither does this. A small sum keeps its leading digits. */
export const money = given((sum) =>
  number(sum && Math.abs(sum) < 0.1 ? { maximumSignificantDigits: 2 } : { minimumFractionDigits: 2, maximumFractionDigits: 2 })(sum),
);

export const bytes = given((size) => (size < 1e9 ? `${Math.max(1, Math.round(size / 1e6))} MB` : `${(size / 1e9).toFixed(1)} GB`));

export const duration = given((seconds) => {
  const minutes = Math.round(seconds / 60);
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 90) return `${number({ maximumSignificantDigits: 2 })(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
});

export const clock = (time) => new Date(time).toLocaleTimeString("en", { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export function when(time) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return `${date.toLocaleDateString("en", { year, month: "short", day: "numeric" })}, ${clock(time)}`;
}

const NAMES = { torndown: "torn down", teardown: "tear down", stop: "stop and keep" };

/** A status, an action, a stage or a figure in words. */
export const words = (name) => (Object.hasOwn(NAMES, name) ? NAMES[name] : name.replaceAll("_", " "));
export const title = (name) => words(name).replace(/^./, (first) => first.toUpperCase());

/** Whoever made a change. The history records the page's and the API's callers as `api` or `api:KEY`. */
export const actor = (name) => name.replace(/^api$/, "the page or API").replace(/^api:/, "the key ");
