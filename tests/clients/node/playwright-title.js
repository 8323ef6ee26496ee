// Prints the title that each page's own script gives it, once it has one.
import { withPage } from "./browser.js";

await withPage(async (page) => {
  for (const url of process.argv.slice(2)) {
    await page.goto(url);
    await page.waitForFunction(() => document.title);
    console.log(await page.title());
  }
});
