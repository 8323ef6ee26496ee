import { PlaywrightCrawler } from "@crawlee/playwright";
import { chromium } from "playwright-core";

const crawler = new PlaywrightCrawler({
  launchContext: { launcher: chromium, launchOptions: { executablePath: process.env.BROWSER } },
  sessionPoolOptions: { blockedStatusCodes: [] },
  requestHandler: async ({ response }) => console.log(await response.text()),
});
await crawler.run(process.argv.slice(2));
