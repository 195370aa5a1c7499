const pounds = new Intl.NumberFormat("en-GB", { style: "currency", currency: "GBP" });
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const price = (pence: number) => pounds.format(pence / 100);
export const timeOfDay = (micros: number | bigint) => clock.format(Number(micros) / 1000);
export const sales = (count: number) => (count === 1 ? "1 sale" : `${count} sales`);

/** A function's own message, without the names of the plugin and the function before it. */
export const reason = (cause = "") => cause.replace(/^plugin .*?: /, "");
