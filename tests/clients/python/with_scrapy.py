import sys

import scrapy
from scrapy.crawler import CrawlerProcess


class Pages(scrapy.Spider):
    name = "pages"
    start_urls = sys.argv[1:]
    # Scrapy drops a 403 before the callback otherwise.
    handle_httpstatus_list = (403,)

    def parse(self, response):
        print(response.text)


process = CrawlerProcess({"DOWNLOAD_VERIFY_CERTIFICATES": True, "LOG_LEVEL": "INFO"})
process.crawl(Pages)
process.start()
