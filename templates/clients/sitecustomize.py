"""Makes Python code under `crawlgate run` trust the gate. Python loads this from PYTHONPATH."""

from __future__ import annotations

import os
import sys

# Importing typing would slow the start of every Python process.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def patch_certifi(certifi: Any) -> None:
    """yt-dlp and others ask certifi for roots, and ignore SSL_CERT_FILE."""
    bundle = os.environ["CRAWLGATE_CA_BUNDLE"]

    def contents() -> str:
        with open(bundle, encoding="ascii") as file:
            return file.read()

    for module in (certifi, certifi.core):
        module.where = lambda: bundle
        module.contents = contents


def patch_selenium(options: Any) -> None:
    """Chromium's headless shell takes the CA's key on its command line alone."""
    original = options.ChromiumOptions.__init__
    flag = "--ignore-certificate-errors-spki-list=" + os.environ["CRAWLGATE_CA_SPKI"]

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.add_argument(flag)

    options.ChromiumOptions.__init__ = init


PATCHES = {
    "certifi": patch_certifi,
    "selenium.webdriver.chromium.options": patch_selenium,
}


class Finder:
    """Patches a module once it has been imported, so that one which is unused costs nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "trafilatura" and os.environ.get("CRAWLGATE_CAPTURED"):
            # It would take this for a SOCKS proxy. Other libraries read HTTP_PROXY too.
            os.environ.pop("http_proxy", None)
        if name not in PATCHES or "CRAWLGATE_CA_BUNDLE" not in os.environ:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (it.find_spec(name, path, target) for it in later if hasattr(it, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        original = loader.exec_module

        def exec_module(module: Any) -> None:
            original(module)
            if module.__name__ == name:
                PATCHES[name](module)

        loader.exec_module = exec_module
        return spec


def load_next() -> None:
    """Runs the sitecustomize that this one hides, if there is one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.meta_path.insert(0, Finder())
load_next()
