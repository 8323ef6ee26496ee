// Holds what the admin page says against what the gate then does.
import assert from "node:assert/strict";
import {
  admin,
  browser,
  crawl,
  download,
  open,
  page,
  press,
  rows,
  see,
  start,
  troubles,
  url,
} from "./admin.js";

const AT_ONCE = { Prefer: "wait=0" };

async function checkThenCrawl(crawler, address, headers = {}) {
  await page.goto(`${admin}/check`);
  await page.getByLabel("URL").fill(address);
  await page.getByLabel("Crawler").selectOption(crawler);
  await press("Check", page.locator("form"));
  const said = await page.locator(".card h2").innerText();
  const got = await crawl(address, crawler, { ...AT_ONCE, ...headers });
  assert.equal(
    said.includes("would send"),
    typeof got === "number",
    `${crawler} ${address}: ${said}`,
  );
  return got;
}

// The run that came before this script.
await page.goto(`${admin}/runs`);
assert.match(await rows().first().innerText(), /prices.*curl.*lost 1 page/s);
await press(/^[0-9a-f]{15}$/);
assert.equal(await download("Download the URLs to retry"), `${url("/broken")}\n`);

const partner = { "User-Agent": "PartnerBot/1.0" };
await crawl(url("/a"), "partner", partner);
assert.equal(await checkThenCrawl("partner", url("/cart/1"), partner), 200);
assert.equal(await checkThenCrawl("prices", url("/cart/1")), "robots_disallow");
const both = { "User-Agent": "Scrapy/2.11 AcmeBot/1.0" };
await crawl(url("/a"), "partner", both);
assert.equal(await checkThenCrawl("partner", url("/b"), both), "robots_disallow");
assert.equal(await checkThenCrawl("trial", url("/cart/1")), 200);
assert.equal(await checkThenCrawl("narrow", url("/a")), "out_of_scope");
assert.equal(await checkThenCrawl("trainer", url("/a")), "usage_reserved");
assert.equal(await checkThenCrawl("prices", url("/1", "other.test")), 200);
assert.equal(await checkThenCrawl("prices", url("/2", "other.test")), "daily_limit");
assert.equal(await checkThenCrawl("prices", url("/", "closed.test")), "outside_hours");

// Every held request is counted, and its record says what held it.
const held = ["other.test", "closed.test"].flatMap((host) =>
  Array.from({ length: 8 }, (_, it) => start(url(`/${it}`, host), "patient").on("error", () => {})),
);
await open("Overview");
await page.locator(".tiles div", { hasText: /Waiting now\s*16/ }).waitFor();
assert.match(await rows().filter({ hasText: "daily limit to" }).innerText(), /other.test.*\s8\s/s);
assert.match(await rows().filter({ hasText: "site's hours" }).innerText(), /closed.test.*\s8\s/s);
for (const request of held) {
  request.destroy();
}
await page.goto(`${admin}/refusals?reason=abandoned`);
await see("it was held because closed.test is crawled only during");
await see("it was held because today's limit");

assert.equal(await crawl(url("/busy")), 429);
assert.equal(await checkThenCrawl("prices", url("/b")), "wait_exceeded");
await open("Overview");
await see(/site.test: Paused until .* It answered 429/);
await press("site.test");
await press("Resume");
await press("Cancel");
assert.equal(await crawl(url("/b"), "prices", AT_ONCE), "wait_exceeded");
await press("Resume");
await press("Resume site.test");
assert.equal(await crawl(url("/b")), 200);

await press("Deny");
await page.getByLabel("Why").fill("A complaint from <their> counsel");
await press("Deny site.test");
await see("A complaint from <their> counsel");
assert.equal(await checkThenCrawl("prices", url("/b")), "site_denied");
await press("site.test");
const report = await download("Download the owner's report");
assert.doesNotMatch(report, /127\.0\.0\.1|counsel/);
await press("Lift the denial");
await press("Lift the denial");
const sent = /The site was sent \d+ requests/;
assert.equal((await page.locator("#live").innerText()).match(sent)[0], report.match(sent)[0]);
console.log(report.match(sent)[0]);
assert.equal(await crawl(url("/b")), 200);
assert.deepEqual(troubles, []);
await browser.close();
