// Numbers as the charts and the live figures show them.

const significant = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, signDisplay: "negative" });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0, signDisplay: "negative" });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

export const count = (value) => whole.format(value);
export const compact = (value) => short.format(value);
export const scientific = (value) => (value ? Number(value.toPrecision(3)).toExponential() : "0");
export const number = (value) => (Math.abs(value) < 1e-4 ? scientific(value) : significant.format(value));
export const gibibytes = (value) => `${value.toFixed(2)} GiB`;
export const percent = (value) => `${significant.format(Math.round(1000 * value) / 10)}%`;
