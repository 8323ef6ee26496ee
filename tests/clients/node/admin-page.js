// Uses the admin page as a person would, while traffic goes through the gate beside it.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import http from "node:http";
import { chromium } from "playwright-core";

const [admin, proxyPort, site] = process.argv.slice(2);

async function crawl(path, crawler = "prices") {
  const headers = { "Proxy-Authorization": `Basic ${btoa(`${crawler}:x`)}` };
  const request = http.get({ host: "127.0.0.1", port: proxyPort, path: site + path, headers });
  const [response] = await once(request, "response");
  await once(response.resume(), "end");
  return response.statusCode;
}

const browser = await chromium.launch({
  executablePath: execFileSync("which", ["chromium"], { encoding: "utf8" }).trim(),
  args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
const page = await browser.newPage();
const troubles = [];
page.on("dialog", (dialog) => troubles.push(`a script ran: ${dialog.message()}`));
page.on("console", (message) => message.type() === "error" && troubles.push(message.text()));
page.on("request", (request) => request.url().startsWith(admin) || troubles.push(request.url()));
const see = (text) => page.getByText(text).first().waitFor();
const open = (name) => page.getByRole("navigation", { name: "Views" }).getByText(name).click();

// The empty state says what to do, and fills in with no reload.
await page.goto(admin);
await see("crawlgate run -- scrapy crawl shop");
await crawl("/a");
await crawl("/cart/1");
await crawl("/trap", "<img src=x onerror=alert(1)>");
await page.getByRole("img", { name: "Refusals: 2 refused, 0 failed" }).waitFor();

// The list is live and filters by keyboard, and a refusal opens on its rule.
await open("Refusals");
await see("<img src=x onerror=alert(1)>");
await page.getByLabel("Crawler").fill("prices");
await page.keyboard.press("Enter");
await page.waitForURL(/crawler=prices/);
await crawl("/cart/2");
await see("/cart/2");
assert.equal(await page.locator("tbody tr").count(), 2);
await page.getByRole("button", { name: "Filter" }).focus();
await page.keyboard.press("Tab");
await page.keyboard.press("Enter");
assert.equal(await page.locator(".decided").textContent(), "Disallow: /cart/");
await see("<script>alert(1)</script>");
const record = page.url();

await open("Check");
await page.getByLabel("URL").fill(`${site}/cart/"><b>`);
await page.keyboard.press("Enter");
await see("line 2, in the group for *: Disallow: /cart/");

assert.equal(await crawl("/busy"), 429);
await open("Hosts");
await page.getByRole("button", { name: "Resume site.test" }).click();
assert.equal(await crawl("/b"), 200);

await open("Set up");
const downloading = page.waitForEvent("download");
await page.getByText("Download the CA").click();
assert.equal((await downloading).suggestedFilename(), "crawlgate-ca.pem");

await page.setViewportSize({ width: 360, height: 740 });
for (const path of ["/", "/refusals", "/hosts", "/crawlers", "/check", "/setup", record]) {
  await page.goto(new URL(path, admin).href);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, path);
}
assert.deepEqual(troubles, []);
await browser.close();
