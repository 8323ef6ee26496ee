"""An ordinary spider that starts at each URL in a file, and follows every link."""

from pathlib import Path

import scrapy


class Broad(scrapy.Spider):
    name = "broad"

    async def start(self):
        for url in Path(self.urls).read_text().split():
            yield scrapy.Request(url)

    def parse(self, response):
        yield from response.follow_all(css="a")
