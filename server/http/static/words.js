// Numbers and times as text.

const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short" };
const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60, second: 1 });

export const whole = (number) => number.toLocaleString("en");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rounded = (number) => String(Number(number.toPrecision(3)));
export const exact = (number) => (Object.is(number, -0) ? "-0.0" : String(number));

export const time = (moment) =>
  new Date(moment).toLocaleString("en-GB", { year: "numeric", month: "short", day: "numeric", ...CLOCK });

export function age(milliseconds) {
  const seconds = Math.max(0, milliseconds / 1000);
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? UNITS.at(-1);
  return count(Math.floor(seconds / length), unit);
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${rounded(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
