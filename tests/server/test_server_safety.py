"""Who is let in, the limits, clients that misbehave, and shutting down."""

import json
import logging
import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead

import openai
import pytest
from serving import HI, LOOPBACK, Gate, launched, served, until
from support import CITY, build_hf_model, check_pages, llamapy_command, prose, random_tokens, record_steps

import llamapy
from llamapy.cli import main
from llamapy.server.bodies import MAX_BODY_BYTES
from llamapy.server.guard import Access
from llamapy.server.refusals import Refusal

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
LONG = {"prompt": "a", "max_tokens": 600, "ignore_eos": True}
ENDLESS = LONG | {"max_tokens": 10**6, "n": 32}  # for `roomy`


@pytest.fixture
def model(tiny_chat):
    return llamapy.load(tiny_chat, speculate=False)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return build_hf_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=10**5)


def test_a_web_page_cannot_drive_it(model):
    with served(model, hosts=["Proxy.test"], origins=["http://ui.test:3000"]) as server:
        own = f"{LOOPBACK}:{server.port}"
        for host in own, "LOCALHOST", f"[::1]:{server.port}", "proxy.test:443":
            assert server.ask(TEXT, SHORT, Host=host)[0] == 200
        for host in "page.test", f"localhost.page.test:{server.port}", "localhost:1@page.test", "":
            assert server.ask(TEXT, SHORT, Host=host)[0] == server.ask("/health", Host=host)[0] == 403
        for origin in "http://page.test", "null", "http://localhost:3000", "http://ui.test", "":
            status, body = server.ask(TEXT, SHORT, Origin=origin)
            assert (status, "--allow-origin" in body["error"]["message"]) == (403, True)
        assert server.ask(TEXT, SHORT, Origin=f"http://{own}")[0] == 200

        for origin, allowed in ("http://ui.test:3000", "http://ui.test:3000"), ("http://page.test", None):
            assert (
                server.begin(TEXT, SHORT, Origin=origin)
                .getresponse()
                .getheader("access-control-allow-origin")
                == allowed
            )
            with closing(HTTPConnection(LOOPBACK, server.port)) as preflight:
                preflight.request(
                    "OPTIONS", TEXT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"}
                )
                assert preflight.getresponse().getheader("access-control-allow-origin") == allowed


def test_where_any_host_is_taken_no_origin_is_the_server_s_own():
    access, headers = (
        Access("k", None, frozenset()),
        [(b"host", b"any.test"), (b"authorization", b"Bearer k")],
    )
    access.check({"headers": headers, "path": TEXT, "method": "POST"})
    with pytest.raises(Refusal, match="web pages"):
        access.check({"headers": [*headers, (b"origin", b"http://any.test")], "path": TEXT, "method": "POST"})


def test_a_key_guards_all_but_health(tiny):
    with launched(tiny, key="s3cret") as server:
        assert [card.id for card in server.client().models.list()] == [tiny.name]
        with pytest.raises(openai.AuthenticationError):
            server.client().with_options(api_key="s3cre").models.list()
        for given in "", "s3cret", "Basic s3cret", "Bearer é":
            for path, body in (
                (TEXT, SHORT),
                ("/metrics", None),
                ("/tokenize", {}),
                ("/health/../metrics", None),
            ):
                assert server.ask(path, body, Authorization=given)[0] == 401
        assert server.ask("/health", Authorization="") == (200, {"status": "ok"})
        for path, status in ("/docs", 404), ("/openapi.json", 404), (TEXT, 405):
            assert (reply := server.ask(path))[0] == status and reply[1]["error"]["message"]


def test_mistakes_in_starting_get_one_line(tiny, monkeypatch, capsys):
    monkeypatch.delenv("LLAMAPY_API_KEY", raising=False)
    with socket.create_server((LOOPBACK, 0)) as taken:
        result = llamapy_command("serve", tiny, "--port", taken.getsockname()[1])
    assert (result.returncode, result.stderr.count(b"\n"), b"in use" in result.stderr) == (1, 1, True)

    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    monkeypatch.setattr(logging.getLogger("llamapy"), "handlers", [])
    for arguments, cause in [
        (["--host", "0.0.0.0"], "LLAMAPY_API_KEY"),
        (["--host", "::"], "LLAMAPY_API_KEY"),
        (["--host", "0.0.0.0", "--api-key", " "], "not empty"),
        (["--port", "70000"], "--port"),
        (["--queue", "0"], "--queue"),
        (["--allow-origin", "*"], "a scheme and a host"),
    ]:
        assert main(["serve", str(tiny), *arguments]) == 1
        assert cause in (line := capsys.readouterr().err) and line.count("\n") == 1


def test_limits_are_answered_while_a_step_runs(model):
    with served(model, queue=4) as server:
        with Gate(model):
            running = server.begin(TEXT, LONG | {"n": 3})
            until(lambda: len(model.engine.scheduler.requests) == 3)
            refused = server.begin(TEXT, SHORT | {"n": 2}).getresponse()
            assert (refused.status, refused.getheader("retry-after")) == (429, "1")
            assert json.load(refused)["error"]["type"] == "rate_limit_error"
            assert server.ask(TEXT, SHORT | {"n": 5})[0] == server.ask(TEXT, {"prompt": "a " * 999})[0] == 400

            announced = {"Content-Length": str(MAX_BODY_BYTES + 1)}  # and none of it is sent
            assert (
                server.ask(TEXT, b"", **announced)[0]
                == server.ask(TEXT, b" " * (MAX_BODY_BYTES + 1))[0]
                == 413
            )
            assert server.ask(TEXT, iter([b" " * 2**20] * 9))[0] == 413  # in chunks
            assert server.ask("/tokenize", b'{"prompt": ""}'.ljust(MAX_BODY_BYTES))[0] == 200
            assert server.ask("/health")[0] == 200
        assert running.getresponse().status == server.ask(TEXT, SHORT | {"n": 4})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_out_of_the_next_step(model, stream):
    with served(model) as server:
        with Gate(model) as gate:
            staying, leaving = (
                server.begin(TEXT, LONG),
                server.begin(TEXT, LONG | {"n": 40, "stream": stream}),
            )
            until(lambda: len(model.engine.scheduler.requests) == 41 and gate.steps)
            gate.allow(2)
            until(lambda: len(gate.steps) == 3)
            leaving.close()
            until(lambda: sum(not request.finish_reason for request in model.engine.scheduler.requests) == 1)
            gate.allow()
            until(lambda: len(gate.steps) == 4)
            assert (gate.steps[2:], len(model.engine.scheduler.requests)) == ([32, 1], 1)
            assert server.metrics()["kv_pages_used"] == 1
        assert json.load(staying.getresponse())["usage"]["completion_tokens"] == 600
        server.await_rest()
        assert server.metrics()["choices_total cancelled"] == 40
    check_pages(model)


def test_a_client_that_does_not_read_holds_up_no_one(model):
    with served(model, queue=8) as server:
        slow = server.begin(TEXT, LONG | {"n": 8, "stream": True, "logprobs": 20})  # megabytes
        server.await_metrics(generated_tokens_total=4800, kv_pages_used=0)
        assert server.ask(TEXT, LONG | {"n": 8})[0] == 200
        assert server.metrics()[f"responses_total {TEXT} 200"] == 1  # the slow one is still being written
        *events, done, _ = slow.getresponse().read().split(b"\n\n")
        counts = [len(json.loads(event[6:])["choices"][0]["logprobs"]["tokens"]) for event in events]
        assert (sum(counts), done) == (4800, b"data: [DONE]")


def test_cached_tokens_tell_a_client_nothing_finer_than_a_page_and_nothing_across_salts(model):
    def cached(prompt, **fields):
        usage = server.ask(TEXT, {"prompt": prompt, "max_tokens": 1} | fields)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with served(model) as server:
        secret = random_tokens(80)
        assert cached(secret) == cached(secret, cache_salt="a") == cached(secret, cache_salt="b") == 0
        assert {cached([*secret[:70], guess, 1]) for guess in (secret[70], 299)} == {64}
        assert cached(secret, cache_salt="a") == 64


def test_a_request_with_many_choices_takes_turns_with_later_ones(roomy):
    with served(llamapy.load(roomy)) as server, closing(server.begin(TEXT, ENDLESS | {"n": 128})):
        server.await_metrics(running_choices=32, waiting_choices=96)
        assert server.ask(TEXT, LONG)[1]["usage"]["completion_tokens"] == 600


def test_a_reply_s_log_probabilities_have_a_limit(model, monkeypatch):
    with served(model) as server:
        steps = record_steps(model)
        status, body = server.ask(TEXT, {"prompt": [5] * 600, "n": 128, "echo": True, "logprobs": 20})
        assert (status, body["error"]["param"], steps) == (400, "logprobs", [])

        monkeypatch.setattr("llamapy.server.job.MAX_LOGPROBS", 600 * 3)
        assert [server.ask(TEXT, LONG | {"logprobs": count})[0] for count in (2, 3)] == [200, 400]
        server.await_rest()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", ["choices", "log-probabilities"])
def test_unread_replies_make_way_the_oldest_first(model, monkeypatch, stream, limit):
    if limit == "log-probabilities":
        monkeypatch.setattr("llamapy.server.job.MAX_HELD_LOGPROBS", 2 * 2 * 600 * 21)
    with served(model, queue=4 if limit == "choices" else 256) as server:
        stalled = []
        for count in range(1, 5):
            body = LONG | {"n": 2, "stream": stream, "logprobs": 20}
            stalled.append(server.begin(TEXT, body, stalled=True))
            server.await_metrics(generated_tokens_total=1200 * count)
        assert server.ask(TEXT, SHORT)[0] == 200
        for connection in stalled[:2]:
            with pytest.raises((ConnectionError, IncompleteRead)):
                connection.getresponse().read()
        for connection in stalled[2:]:
            assert connection.getresponse().read().count(b'"finish_reason":"length"') == 2


def test_a_failed_step_ends_its_requests_and_not_the_server(model, monkeypatch, caplog):
    def failing(_):
        raise MemoryError("a private prompt")

    with served(model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(model.engine.runner, "forward", failing)
            status, body = server.ask(TEXT, SHORT)
            assert (status, body["error"]["type"]) == (500, "server_error")
            with pytest.raises(openai.APIError, match="MemoryError"):
                list(server.client().chat.completions.create(model="", messages=HI, stream=True))
        assert server.ask(TEXT, SHORT)[0] == 200
        server.await_rest()
    assert "MemoryError at" in caplog.text and "private" not in caplog.text


def test_metrics_count_what_was_served(model):
    with served(model) as server:
        usages = [
            server.ask(TEXT, LONG | {"prompt": prose(40), "max_tokens": 5})[1]["usage"] for _ in range(2)
        ]
        server.ask("/made/up")
        found = server.metrics()
    assert found["prompt_tokens_total"] == 2 * usages[0]["prompt_tokens"]
    assert found["cached_tokens_total"] == usages[1]["prompt_tokens_details"]["cached_tokens"] > 0
    assert (found["generated_tokens_total"], found["first_token_seconds_count"]) == (10, 2)
    assert (found[f"responses_total {TEXT} 200"], found["responses_total other 404"]) == (2, 1)


def test_sigterm_lets_a_request_finish_and_no_prompt_is_logged(roomy):
    with launched(roomy, "--grace", 300) as server:
        server.ask(TEXT + "?private", {"prompt": "private", "private": 1})
        server.ask(CHAT, b"private")
        idle = server.begin("/health")
        running = server.begin(
            TEXT, LONG | {"prompt": "private", "max_tokens": 1000, "n": 64, "stream": True}
        )
        response = running.getresponse()
        server.process.terminate()
        assert response.read().count(b'"finish_reason":"length"') == 64
        assert server.process.wait(60) == 0
        assert "private" not in server.process.stdout.read() + server.process.stderr.read()
        idle.close()


@pytest.mark.parametrize(("grace", "signals"), [(1, [signal.SIGTERM]), (300, [signal.SIGINT, signal.SIGINT])])
def test_the_wait_for_requests_has_a_bound(roomy, grace, signals):
    with launched(roomy, "--grace", grace) as server:
        streamed, whole = (
            server.begin(TEXT, ENDLESS | {"stream": True}).getresponse(),
            server.begin(TEXT, ENDLESS),
        )
        stuck = server.begin(TEXT, b"{", **{"Content-Length": "9"})
        server.await_metrics(waiting_choices=32)
        server.process.send_signal(signals[0])
        assert "stopping" in server.process.stderr.readline()
        for again in signals[1:]:
            server.process.send_signal(again)
        assert b"the server is stopping" in streamed.read().splitlines()[-2]
        assert (whole.getresponse().status, server.process.wait(60), server.process.stderr.read()) == (
            503,
            0,
            "",
        )
        stuck.close()


def test_a_schema_that_takes_minutes_to_compile_does_not_hold_up_the_end(tiny):
    schema = {"patternProperties": {f"^k{number}$": {} for number in range(9000)}}
    with launched(tiny, "--grace", 0) as server:
        body = SHORT | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        with closing(server.begin(TEXT, body)):
            assert server.ask(TEXT, SHORT)[0] == 200
            server.process.terminate()
            assert server.process.wait(60) in (0, 1)


def mixed_request(seed):
    """(kind, path, body)"""
    rng = random.Random(seed)
    text = prose(30, seed=rng.randrange(5)) * rng.randrange(2) + prose(rng.randrange(1, 30), seed)
    body = {
        "seed": seed,
        "max_tokens": rng.randrange(1, 24),
        "stream": rng.random() < 0.5,
        "n": rng.choice([1, 1, 1, 3]),
    }
    path, own = rng.choice(
        [
            (TEXT, {"prompt": text, "stop": "e", "frequency_penalty": 1}),
            (TEXT, {"prompt": [text, "a"], "logprobs": 2, "echo": True}),
            (CHAT, {"messages": [{"role": "user", "content": text}], "logprobs": True}),
            (
                CHAT,
                {"messages": HI, "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
            ),
        ]
    )
    kind = rng.choices(["good", "leaves", "malformed", "too long"], [7, 1, 1, 1])[0]
    body |= own
    if kind == "leaves":
        body |= {"max_tokens": 500, "ignore_eos": True}
    if kind == "malformed":
        body = rng.choice(
            [
                json.dumps(body)[: rng.randrange(40)].encode(),
                body | {"n": "many"},
                body | {"logit_bias": {"999999": 1}},
            ]
        )
    if kind == "too long":
        flood = "a b " * rng.choice([5000, 200_000])
        body |= (
            {"prompt": ["a", flood]} if path == TEXT else {"messages": [{"role": "user", "content": flood}]}
        )
    return kind, path, body


def joined(raw):
    """Each choice's text, log-probabilities and reason, however they were cut into events."""
    documents = (
        [json.loads(e[6:]) for e in raw.split(b"\n\n")[:-2]] if raw.startswith(b"data") else [json.loads(raw)]
    )
    choices = {}
    for part in (choice for document in documents for choice in document["choices"]):
        text, logprobs, _ = choices.get(part["index"], ("", [], None))
        text += part.get("text", "") + part.get("delta", part.get("message", {})).get("content", "")
        new = part["logprobs"] or {}
        choices[part["index"]] = (
            text,
            logprobs + new.get("content", new.get("token_logprobs", [])),
            part["finish_reason"],
        )
    return choices


@pytest.mark.skipif(sys.platform != "linux", reason="the memory metric is Linux's")
def test_2000_mixed_requests_from_64_clients(tiny_chat):
    def send(seed):
        kind, path, body = mixed_request(seed)
        with closing(server.begin(path, body)) as connection:
            if kind == "leaves":  # at once, or in the middle of a stream
                if body["stream"] and seed % 2:
                    connection.getresponse().read(50)
                return None
            response = connection.getresponse()
            raw = response.read()
        assert response.status == (200 if kind == "good" else 400), raw
        return joined(raw) if kind == "good" else None

    source, replies, memory = os.environ.get("SOAK_MODEL", tiny_chat), [], []
    pages = "24MB" if source != tiny_chat else "1MB"  # too few for 32 at a time
    with (
        launched(source, "--queue", 512, "--cache-memory", pages) as server,
        ThreadPoolExecutor(64) as clients,
    ):
        for start in range(0, 2000, 400):
            replies += clients.map(send, range(start, start + 400))
            server.await_rest()
            memory.append(server.metrics()["process_resident_memory_bytes"] / 1e6)
        counts = {
            name: value
            for name, value in server.metrics().items()
            if name.startswith(("responses_t", "choices_t"))
        }
        for seed, reply in enumerate(replies):
            assert reply is None or send(seed) == reply
        server.process.terminate()
        assert (server.process.wait(60), "failed" in server.process.stderr.read()) == (0, False)
    print(sum(map(bool, replies)), "replies compared; MB:", memory, counts)
    assert counts["choices_total cancelled"] > 50 and not any(name.endswith(" 500") for name in counts)
    assert memory[-1] < 1.15 * memory[1]
