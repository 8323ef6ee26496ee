import { execSync } from "node:child_process";
import { chromium } from "playwright-core";

/** Gives `use` a page that goes through the gate. */
export async function withPage(use) {
  const gate = new URL(process.env.CRAWLGATE_PROXY);
  const browser = await chromium.launch({
    executablePath: execSync("command -v chromium", { encoding: "utf8" }).trim(),
    // Chromium takes no credentials from a proxy's URL.
    proxy: {
      server: gate.origin,
      username: decodeURIComponent(gate.username),
      password: decodeURIComponent(gate.password),
    },
    args: [
      `--ignore-certificate-errors-spki-list=${process.env.CRAWLGATE_CA_SPKI}`,
      // Only for the tests, in which no look-up may leave loopback.
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ],
  });
  try {
    const page = await browser.newPage();
    page.setDefaultTimeout(150_000);
    await use(page);
  } finally {
    await browser.close();
  }
}
