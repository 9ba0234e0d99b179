export const number = (value) => value.toLocaleString("en-US");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

/** Rounded down, so that 100% means all. */
export const percent = (fraction) => `${Math.floor(fraction * 100 + 1e-6)}%`;

export const rate = (perSecond) => number(perSecond < 10 ? Number(perSecond.toPrecision(2)) : Math.round(perSecond));

export function duration(seconds) {
  if (seconds < 1) return "<1 s";
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  if (whole < 60) return `${whole} s`;
  if (minutes < 60) return `${minutes} min ${whole % 60} s`;
  return `${number(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  const amount = count / 1024 ** power;
  return `${amount.toFixed(power > 0 && amount < 10 ? 1 : 0)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

/** In the time zone that was chosen in Airflow, which is by default the browser's. */
export function moment(iso) {
  const options = { dateStyle: "short", timeStyle: "medium" };
  try {
    return new Date(iso).toLocaleString("sv-SE", { ...options, timeZone: JSON.parse(localStorage.timezone) });
  } catch {
    return new Date(iso).toLocaleString("sv-SE", options);
  }
}
