import sys

import httpx

with httpx.Client(timeout=150) as client:
    for url in sys.argv[1:]:
        print(client.get(url).text)
