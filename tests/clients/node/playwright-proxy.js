// Goes through the proxy that it is given, which Chromium tells its password only when asked.
import { withPage } from "./browser.js";

const [url, ...urls] = process.argv.slice(2);
const { origin, username, password } = new URL(url);
await withPage(
  async (page) => {
    for (const url of urls) {
      console.log(await (await page.goto(url)).text());
    }
  },
  { proxy: { server: origin, username, password } },
);
