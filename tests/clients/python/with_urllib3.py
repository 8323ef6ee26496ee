import sys

import urllib3

for url in sys.argv[1:]:
    print(urllib3.request("GET", url).data.decode())
