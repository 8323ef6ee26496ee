import { chromium } from "playwright-core";

export async function withPage(use, options = {}) {
  const browser = await chromium.launch({ executablePath: process.env.BROWSER, ...options });
  try {
    await use(await browser.newPage());
  } finally {
    await browser.close();
  }
}
