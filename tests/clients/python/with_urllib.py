import sys
from urllib.error import HTTPError
from urllib.request import urlopen

for url in sys.argv[1:]:
    try:
        response = urlopen(url)
    except HTTPError as refusal:
        response = refusal
    with response:
        print(response.read().decode())
