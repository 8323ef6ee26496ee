import { HttpCrawler, ProxyConfiguration } from "@crawlee/http";

const crawler = new HttpCrawler({
  // Without this, Crawlee goes direct.
  proxyConfiguration: new ProxyConfiguration({ proxyUrls: [process.env.CRAWLGATE_PROXY] }),
  ignoreSslErrors: false,
  navigationTimeoutSecs: 150,
  // By default a 403 is taken for a block, and is retried in a new session.
  sessionPoolOptions: { blockedStatusCodes: [] },
  additionalMimeTypes: ["text/plain"],
  requestHandler: ({ body }) => console.log(body.toString()),
});
await crawler.run(process.argv.slice(2));
