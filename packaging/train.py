"""Gives an instrumented crawlgate a simulated crawl on loopback, for profile-guided optimisation.

Usage: train.py PROGRAM CLIENTS. Each client makes 300 requests.
It shares no page, rule or client with the benchmarks, so that they do not measure what was trained.
"""

import asyncio
import gzip
import random
import socket
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import brotli  # type: ignore[import-untyped]
import httpx
import trustme
from hypercorn.asyncio import serve
from hypercorn.config import Config
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, Scope

SEED = random.Random(1)
HOSTS = [f"www.shop{number}.test" for number in range(150)]
WORDS = ["".join(SEED.choices("etaoinshrdlucmfwé", k=SEED.randint(2, 9))) for _ in range(3000)]
ROBOTS = "User-agent: BadBot\nDisallow: /\n\nUser-agent: *\nDisallow: /basket\n" + "".join(
    SEED.choice(["Disallow: /{}/x\n", "Disallow: /*&{}=\n", "Allow: /{}/*.css$\n"]).format(word)
    for word in WORDS[:60]
)
# The first part of a path says how the site answers. The numbers are their shares of the crawl.
KINDS = {"item": 45, "static": 20, "basket": 15, "account": 8, "api": 6, "moved": 3, "gone": 3}
CRAWLERS = {"plain": "", "dataset": "purposes = ['ai-train']", "nightly": "cache = 'private'"}


def html(paragraphs: int) -> dict[str, bytes]:
    """A page in each content coding."""
    head = "<!doctype html><meta charset=utf-8><title>Shop</title><style>p{margin:0}</style>"
    head += '<meta name="viewport" content="width=device-width"><meta name=robots content=follow>'
    body = "".join(
        f'<p class="text"><a href="/item/{n}">{" ".join(SEED.choices(WORDS, k=20))}</a></p>\n'
        for n in range(paragraphs)
    )
    page = (head + body).encode()
    return {"identity": page, "gzip": gzip.compress(page), "br": brotli.compress(page, quality=4)}


PAGES = [html(size) for size in [2] * 12 + [10] * 8 + [40] * 3 + [400]]


def answer(path: str, request: dict[bytes, bytes]) -> tuple[int, dict[str, str], bytes]:
    kind = path.split("/")[1]
    page = PAGES[sum(path.encode()) % len(PAGES)]
    coding = SEED.choice(["identity", "identity", "gzip", "gzip", "br"])
    fields = {"content-type": "text/html", "content-encoding": coding, "cache-control": "no-store"}
    match kind:
        case "robots.txt":
            return 200, {"content-type": "text/plain"}, ROBOTS.encode()
        case "item":
            return 200, fields, page[coding]
        case "static":
            return 200, fields | {"cache-control": "public, max-age=600"}, page[coding]
        case "account":
            session = {"etag": '"1"', "cache-control": "private", "set-cookie": "seen=1"}
            if b"if-none-match" in request:
                return 304, session, b""
            return 200, fields | session, page[coding]
        case "api":
            return 200, {"content-type": "application/json"}, b'{"price": 3}'
        case "moved":
            return 301, {"location": "/item/1"}, b""
    return 404, {}, b"not found"


async def site(scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
    if scope["type"] != "http":
        return
    while (await receive()).get("more_body"):
        pass
    status, fields, body = answer(scope["path"], dict(scope["headers"]))
    if SEED.random() < 0.7 and status != 304:
        fields["content-length"] = str(len(body))
    headers = [(name.encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": False})


def urls(origins: list[str], count: int) -> Iterator[str]:
    for kind in SEED.choices(list(KINDS), list(KINDS.values()), k=count):
        repeats = kind in ("static", "account")
        page = SEED.randrange(3) if repeats else f"{SEED.choice(WORDS)}?id={SEED.randrange(10**6)}"
        yield f"{SEED.choice(origins)}/{kind}/{page}"


async def crawl(client: httpx.AsyncClient, wanted: Iterator[str]) -> None:
    for url in wanted:
        posts = "/api/" in url and SEED.random() < 0.5
        response = await (client.post(url, json={"page": 2}) if posts else client.get(url))
        expected = [403] if "/basket/" in url else [200, 301, 404]
        if response.status_code not in expected:
            sys.exit(f"{url} got {response.status_code}: {response.text}")
        client.cookies.clear()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start_sites(home: Path, stop: asyncio.Event) -> tuple[asyncio.Task[None], list[str]]:
    """The server, and a URL for its http and its https port with `{}` for the host."""
    authority, config, http, https = trustme.CA(), Config(), free_port(), free_port()
    authority.cert_pem.write_to_path(home / "sites-ca.pem")
    authority.issue_cert(*HOSTS).private_key_and_cert_chain_pem.write_to_path(home / "sites.pem")
    config.certfile = config.keyfile = str(home / "sites.pem")
    config.bind, config.insecure_bind = [f"127.0.0.1:{https}"], [f"127.0.0.1:{http}"]
    config.loglevel, config.keep_alive_timeout = "error", 600
    config.keep_alive_max_requests = 10**6
    server = asyncio.create_task(serve(site, config, shutdown_trigger=stop.wait))
    return server, [f"http://{{}}:{http}", f"https://{{}}:{https}"]


def settings(port: int) -> str:
    pins = "".join(f"network.resolve.'{host}' = '127.0.0.1'\n" for host in HOSTS)
    crawlers = "".join(
        f"[[crawler]]\nname = '{name}'\npassword = 'x'\n{more}\n" for name, more in CRAWLERS.items()
    )
    return f"""listen = '127.0.0.1:{port}'
state_dir = 'state'
admin.listen = '127.0.0.1:0'
pacing.default_delay = '0s'
tls.extra_roots = ['sites-ca.pem']
network.allow_private = ['127.0.0.1']
network.nameservers = ['127.0.0.1:9']
{pins}{crawlers}
[[site]]
hosts = {HOSTS[::2]}
delay = '1ms'
"""


async def train(program: Path, home: Path, clients: int) -> None:
    stop, port = asyncio.Event(), free_port()
    server, schemes = start_sites(home, stop)
    (home / "gate.toml").write_text(settings(port))
    command = [str(program), "--config", str(home / "gate.toml")]

    async def run(*args: str, text: str = "", codes: tuple[int, ...] = (0,)) -> str:
        done = await asyncio.to_thread(
            subprocess.run, [*command, *args], input=text, capture_output=True, text=True, env={}
        )
        if done.returncode not in codes:
            sys.exit(f"crawlgate {args[0]}: {done.stderr}")
        return done.stdout

    trust = ssl.create_default_context(cadata=await run("ca", "--pem"))
    with (home / "log").open("w") as log:
        gate = await asyncio.create_subprocess_exec(
            *command, "serve", env={}, stdout=log, stderr=log
        )
    try:
        while (await run("status", codes=(0, 1))).count(str(port)) == 0:
            if gate.returncode is not None:
                sys.exit((home / "log").read_text())
        for number in range(clients):
            crawler = SEED.choice(["plain", *CRAWLERS])
            origins = [SEED.choice(schemes).format(host) for host in SEED.sample(HOSTS, 6)]
            async with httpx.AsyncClient(
                proxy=f"http://{crawler}:x@127.0.0.1:{port}",
                verify=trust,
                trust_env=False,
                timeout=60,
                http2=number % 4 == 0,
                limits=httpx.Limits(max_keepalive_connections=0 if number % 10 == 1 else 100),
                headers={"user-agent": "ShopBot/2.0 (+https://shop.example/bot)"},
            ) as client:
                wanted = urls(origins, 300)
                await asyncio.gather(*(crawl(client, wanted) for _ in range(4)))
        listed = "\n".join(urls([schemes[0].format(host) for host in HOSTS], 20_000))
        await run("check", "--crawler", "plain", "-", text=listed, codes=(0, 1))
        await run("recheck", "-", text=await run("manifest"), codes=(0, 1))
        for review in ["log", "log --denied --json", "log --lost", "report"]:
            await run(*review.split())
    finally:
        # A gate writes its counts when it exits.
        if gate.returncode is None:
            gate.terminate()
        await gate.wait()
        stop.set()
        await server


if __name__ == "__main__":
    program, clients = Path(sys.argv[1]).resolve(), int(sys.argv[2])
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(asyncio.wait_for(train(program, Path(folder), clients), 900))
