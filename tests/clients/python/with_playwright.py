import os
import sys

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=os.environ["BROWSER"]).new_page()
    for url in sys.argv[1:]:
        print(page.goto(url).text())
