// Works in the admin page as a person would, while traffic goes through the gate beside it.
import assert from "node:assert/strict";
import {
  admin,
  browser,
  crawl,
  gateProcess,
  open,
  page,
  press,
  rows,
  see,
  troubles,
  url,
} from "./admin.js";

// The empty state says what to do, and fills in with no reload.
await page.goto(admin);
await see("-- scrapy crawl shop");
await crawl(url("/a"));
await crawl(url("/cart/gr%C3%BCn", "xn--bcher-kva.test"));
await crawl(url("/trap"), "<img src=x onerror=alert(1)>");
await page.getByRole("img", { name: "Refusals: 2 refused, 0 failed" }).waitFor();

// A refusal opens on its rule.
await open("Refusals");
await see("<img src=x onerror=alert(1)>");
await press("/cart/");
assert.equal(await page.locator(".decided").textContent(), "Disallow: /cart/");
await see("<script>alert(1)</script>");
const record = page.url();

// An old refusal is found by paging, by a search, and in its group.
for (let number = 0; number < 250; number++) {
  await crawl(url(`/cart/${number}`));
}
await open("Refusals");
await see("/cart/249");
assert.equal(await rows().count(), 200);
await press("Older");
assert.equal(await rows().count(), 52);
const searches = [
  ["Host", "BÜCH"],
  ["Host", url("/any", "bücher.test")],
  ["URL", "grün"],
  ["URL", url("/cart/grün#top", "bücher.test")],
];
for (const [box, text] of searches) {
  await open("Refusals");
  await page.getByLabel(box).fill(text);
  await press("Filter");
  assert.match(await page.locator("tbody").innerText(), /^[^\n]*gr%C3%BCn[^\n]*$/, text);
}
await page.goBack();
assert.deepEqual([await page.getByLabel("URL").inputValue(), await rows().count()], ["", 200]);
await page.getByLabel("Show").selectOption("rule");
await press("Filter");
assert.match(await rows().first().innerText(), /site.test.*Disallow: \/cart\/.*250/s);

await open("Check");
await page.getByLabel("URL").fill(url('/cart/"><b>'));
await press("Check", page.locator("form"));
const check = page.url();
await open("Hosts");
await page.goBack();
await see("line 2, in the group for *: Disallow: /cart/");

// Nothing moves under the reader, and the page says whenever it has stopped.
await open("Refusals");
const pauses = [
  ["the pointer is on it", () => rows().first().hover(), () => page.mouse.move(0, 0)],
  [
    "text is selected",
    () => rows().first().selectText(),
    () => page.evaluate(() => getSelection().removeAllRanges()),
  ],
  [
    "the keyboard's focus",
    () => page.getByRole("button", { name: "Filter" }).press("Tab"),
    () => page.keyboard.press("Shift+Tab"),
  ],
];
for (const [number, [why, begin, end]] of pauses.entries()) {
  await begin();
  await see(why);
  await crawl(url(`/cart/new-${number}`));
  await page.waitForResponse(async (it) => (await it.text()).includes(`new-${number}`));
  assert.equal(await page.getByText(`new-${number}`).count(), 0);
  await end();
  await see(`new-${number}`);
}
process.kill(Number(gateProcess), "SIGSTOP");
await see("The gate does not answer").finally(() => process.kill(Number(gateProcess), "SIGCONT"));

await page.setViewportSize({ width: 320, height: 740 });
const views =
  "/ /runs /refusals /refusals?group=rule /hosts /hosts/site.test /hosts/site.test/deny";
for (const path of [...views.split(" "), "/crawlers", "/setup", check, record]) {
  await page.goto(new URL(path, admin).href);
  const widths = () => [...document.querySelectorAll("html, .table")].map((it) => it.scrollWidth);
  assert.equal(Math.max(...(await page.evaluate(widths))), 320, path);
}
assert.deepEqual(troubles, []);
await browser.close();
