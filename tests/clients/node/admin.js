// What the admin page's tests share: a browser on the page, and a crawler beside it.
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import http from "node:http";
import { chromium } from "playwright-core";

export const [admin, proxyPort, sitePort, gateProcess] = process.argv.slice(2);
export const url = (path, host = "site.test") => `http://${host}:${sitePort}${path}`;

export function start(address, crawler = "prices", more = {}) {
  const headers = { "Proxy-Authorization": `Basic ${btoa(`${crawler}:x`)}`, ...more };
  return http.get({ host: "127.0.0.1", port: proxyPort, path: address, headers });
}

export async function crawl(...what) {
  const [response] = await once(start(...what), "response");
  await once(response.resume(), "end");
  return response.headers["crawlgate-refusal"] ?? response.statusCode;
}

export const browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
export const page = await browser.newPage();
export const troubles = [];
page.on("dialog", (dialog) => troubles.push(`a script ran: ${dialog.message()}`));
page.on("console", (message) => message.type() === "error" && troubles.push(message.text()));
page.on("request", (request) => request.url().startsWith(admin) || troubles.push(request.url()));

export const see = (text) => page.getByText(text).first().waitFor();
export const rows = () => page.locator("tbody tr");

/** Clicks, waits for the next page, and takes the pointer away, since it would pause live updates. */
export async function press(name, within = page) {
  const target = within.getByRole("link", { name }).or(within.getByRole("button", { name }));
  await Promise.all([page.waitForEvent("load"), target.first().click()]);
  await page.mouse.move(0, 0);
}

export const open = (name) => press(name, page.getByRole("navigation", { name: "Views" }));

export async function download(name) {
  const downloading = page.waitForEvent("download");
  await page.getByRole("link", { name }).click();
  await page.mouse.move(0, 0);
  return (await (await (await downloading).createReadStream()).toArray()).join("");
}
