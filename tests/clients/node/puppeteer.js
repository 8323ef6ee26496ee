import puppeteer from "puppeteer-core";

const browser = await puppeteer.launch({ executablePath: process.env.BROWSER });
try {
  const page = await browser.newPage();
  for (const url of process.argv.slice(2)) {
    const response = await page.goto(url);
    console.log(await response.text());
  }
} finally {
  await browser.close();
}
