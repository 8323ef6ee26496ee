import { withPage } from "./browser.js";

await withPage(async (page) => {
  for (const url of process.argv.slice(2)) {
    const response = await page.goto(url);
    console.log(await response.text());
  }
});
