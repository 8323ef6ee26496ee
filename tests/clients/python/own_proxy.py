import sys

import requests

session = requests.Session()
for url in sys.argv[2:]:
    print(session.get(url, proxies={"http": sys.argv[1], "https": sys.argv[1]}).text)
