import sys

from trafilatura.downloads import fetch_response
from trafilatura.settings import DEFAULT_CONFIG

# Only for the tests, whose sites are on loopback.
DEFAULT_CONFIG["DEFAULT"]["SSRF_PROTECTION"] = "off"

for url in sys.argv[1:]:
    print(fetch_response(url, decode=True).html)
