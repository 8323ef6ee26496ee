import os
import sys

from selenium import webdriver

options = webdriver.ChromeOptions()
options.binary_location = os.environ["BROWSER"]
options.add_argument("--headless")
with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as driver:
    for url in sys.argv[1:]:
        driver.get(url)
        print(driver.page_source)
