import asyncio
import sys

import httpx


async def main():
    async with httpx.AsyncClient(http2=sys.argv[1] == "h2") as client:
        for response in await asyncio.gather(*map(client.get, sys.argv[2:])):
            print(response.http_version, response.text)


asyncio.run(main())
