import { HttpCrawler } from "@crawlee/http";

// The options let the test see a refusal, and a certificate that is not trusted.
const crawler = new HttpCrawler({
  ignoreSslErrors: false,
  sessionPoolOptions: { blockedStatusCodes: [] },
  additionalMimeTypes: ["text/plain"],
  requestHandler: ({ body }) => console.log(body.toString()),
});
await crawler.run(process.argv.slice(2));
