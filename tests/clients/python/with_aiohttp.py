import asyncio
import sys

import aiohttp


async def main():
    # Without trust_env, aiohttp goes direct.
    async with aiohttp.ClientSession(trust_env=True) as session:
        for url in sys.argv[1:]:
            async with session.get(url) as response:
                print(await response.text())


asyncio.run(main())
