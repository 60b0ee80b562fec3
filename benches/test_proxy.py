"""The proxy beside nginx, LiteLLM's and Headroom. CI does not run this.

PEERS names a folder with two virtual environments: `litellm`, with litellm[proxy], and `headroom`,
with headroom-ai[proxy]. Without it, nginx is the only peer.
"""

import asyncio
import json
import os
import random
import re
import secrets
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support.provider import server_sent
from tests.support.real_servers import free_port, nginx, running
from tests.support.upstream import served
from tests.support.wires import CHAT

pytestmark = pytest.mark.slow

PEERS, SOAK_SECONDS = os.environ.get("PEERS"), int(os.environ.get("SOAK_SECONDS", "300"))
EVENTS = list(map(server_sent, CHAT.events(CHAT.reply("Done.", 1000, 0))))
KEY = f"sk-{secrets.token_hex(32)}"
UNBUFFERED = "client_max_body_size 0; proxy_request_buffering off; proxy_http_version 1.1;"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
OFFLINE |= {"HEADROOM_TELEMETRY": "off", "HEADROOM_UPDATE_CHECK": "off", "DO_NOT_TRACK": "1"}
OFFLINE |= {"HF_HUB_OFFLINE": "1", "HEADROOM_OFFLINE": "1", "HEADROOM_BEACON": "off"}


async def model(scope, receive, send):
    """It reads a request and streams a reply. With a query, it first ticks for two seconds."""
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"text/event-stream")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for _ in range(20 if scope["query_string"] else 0):
        tick = b": %f\n\n" % time.time()
        await send({"type": "http.response.body", "body": tick, "more_body": True})
        await asyncio.sleep(0.1)
    await send({"type": "http.response.body", "body": b"".join(EVENTS)})


@pytest.fixture
def upstream():
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "benches.test_proxy:model", "--port", port]
    with running([*command, "--lifespan", "off", "--no-access-log"], port) as url:
        yield url


def body_of(size):
    steps = (
        CHAT.agent(size // 930_000, 693_000, text=3000)
        if size > 10**6
        else CHAT.agent(3, text=1000)
    )
    return CHAT.dumps(CHAT.request(steps, model="gpt-4o", stream=True))


def call(connection, *pieces, query=""):
    headers = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
    headers["content-length"] = str(sum(map(len, pieces)))
    connection.request("POST", CHAT.path + query, pieces, headers)
    response = connection.getresponse()
    assert response.status == 200, response.read()[:300]
    return response


def connect(url):
    return closing(HTTPConnection(url.removeprefix("http://"), timeout=120))


def memory(process, field):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        * 1024
    )


def peers(upstream, folder, stack):
    if not PEERS:
        return {}
    target = {"model": "openai/gpt-4o", "api_base": f"{upstream}/v1", "api_key": "none"}
    config = {"model_list": [{"model_name": "gpt-4o", "litellm_params": target}]}
    config["general_settings"] = {"master_key": KEY}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    commands = {
        "LiteLLM": [f"{PEERS}/litellm/bin/litellm", "--config", folder / "litellm.yaml"],
        "Headroom": [f"{PEERS}/headroom/bin/headroom", "proxy", "--openai-api-url", upstream],
    }
    commands["Headroom"] += ["--anthropic-api-url", upstream, "--no-rate-limit", "--no-cache"]
    env = ["env", f"HOME={folder}", *(f"{name}={value}" for name, value in OFFLINE.items())]
    ports = {name: free_port() for name in commands}
    return {
        name: stack.enter_context(
            running([*env, *commands[name], "--host", "127.0.0.1", "--port", port], port)
        )
        for name, port in ports.items()
    }


def test_beside_the_peers(targets, upstream, tmp_path):
    with ExitStack() as stack:
        urls = {"direct": upstream, "ours": stack.enter_context(served("--upstream", upstream)).url}
        urls["nginx"] = stack.enter_context(nginx(upstream, tmp_path, UNBUFFERED))
        urls |= peers(upstream, tmp_path, stack)
        ms = {}
        for size, rounds in ((4000, 40), (20 * 10**6, 3)):
            body, times = body_of(size), {name: [] for name in urls}
            for name in [*urls] * 4:
                with connect(urls[name]) as connection:
                    for _ in range(rounds):
                        start = time.perf_counter()
                        assert b"Done." in call(connection, body).read()
                        times[name].append(1000 * (time.perf_counter() - start))
            ms[size] = {name: statistics.median(each) for name, each in times.items()}
    small, large = ms.values()
    for name in urls:
        targets.note(f"{name}: {small[name]:.2f} ms for 4 KB; for 20 MB", large[name], " ms")
    targets.at_most("20 MB, against nginx", large["ours"] / large["nginx"], 1.5, "x")
    for name in urls.keys() - {"direct", "ours", "nginx"}:
        added = (small["ours"] - small["direct"]) / (small[name] - small["direct"])
        targets.at_most(f"added to 4 KB, against {name}", added, 0.1, "x")
        targets.at_most(f"20 MB, against {name}", large["ours"] / large[name], 0.2, "x")


@pytest.mark.parametrize("limit", ["500MB", "16MiB"])
def test_peak_memory(targets, upstream, limit):
    body = body_of(100 * 10**6)
    with (
        served("--upstream", upstream, "--limit", limit) as proxy,
        connect(proxy.url) as connection,
    ):
        call(connection, body_of(2 * 10**6)).read()
        before = memory(proxy, "VmRSS")
        call(connection, body).read()
        share = (memory(proxy, "VmHWM") - before) / len(body)
    targets.at_most(f"peak memory for 100 MB under {limit}, against the body", share, 1.5, "x")


def test_100_agents(targets, upstream):
    """Each has a history of its own, and calls every ten seconds or so."""
    head, tail = body_of(20 * 10**6).split(b"Fix the checkout page.")
    end, delays, resident = time.monotonic() + SOAK_SECONDS, [], []

    def agent(number):
        rng = random.Random(number)
        time.sleep(rng.uniform(0, 10))
        with connect(proxy.url) as connection:
            while time.monotonic() < end:
                for line in call(connection, head, b"Task %d." % number, tail, query="?slowly"):
                    if line.startswith(b": "):
                        delays.append(time.time() - float(line[2:]))
                resident.append(memory(proxy, "VmRSS") / 10**6)
                time.sleep(rng.uniform(6, 10))

    with (
        served("--upstream", upstream, "--limit", "16MiB") as proxy,
        ThreadPoolExecutor(100) as agents,
    ):
        list(agents.map(agent, range(100)))
    fifth = len(resident) // 5
    early, late = (
        statistics.mean(resident[fifth : 2 * fifth]),
        statistics.mean(resident[-2 * fifth : -fifth]),
    )
    targets.at_most(
        f"{len(resident):,} calls: memory, against {early:.0f} MB early on", late / early, 1.1, "x"
    )
    for what, share in (("median", 0.5), ("99th percentile", 0.99), ("worst", 1)):
        delay = sorted(delays)[int(share * (len(delays) - 1))]
        targets.note(f"  delay of a stream's event, {what}", delay * 1000, " ms")
