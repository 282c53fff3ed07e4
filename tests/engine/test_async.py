"""The async calls give what the plain ones do, in one batch, and can be cancelled."""

import asyncio
import threading

import pytest
from serving import HI, Gate, until
from support import check_pages, record_steps

import llamapy

ENDLESS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture
def model(tiny_chat):
    with llamapy.load(tiny_chat) as model:
        yield model
        until(lambda: not any(thread.name == "llamapy steps" for thread in threading.enumerate()))
        assert all(x.finish_reason for x in model.engine.scheduler.requests)
        check_pages(model)


def test_the_results_are_those_of_the_plain_calls(model):
    options, counts = {"max_tokens": 20, "seed": 1}, []

    async def joined(stream):
        return "".join([piece async for piece in stream]), await stream.result()

    async def main():
        return await asyncio.gather(
            model.agenerate("a", **options),
            model.achat(HI, **options),
            model.agenerate(["a", "b"], progress=lambda *x: counts.append(x), **options),
            joined(model.astream("a", **options)),
            joined(model.astream_chat(HI, **options)),
        )

    one, reply = model.generate("a", **options), model.chat(HI, **options)
    both = model.generate(["a", "b"], progress=lambda *x: counts.append(x), **options)
    assert asyncio.run(main()) == [one, reply, both, (one.text, one), (reply.text, reply)]
    assert counts == [("generating", 1, 2), ("generating", 2, 2)] * 2


def test_coroutines_share_a_batch_and_leave_the_event_loop_free(model):
    async def main():
        with Gate(model) as gate:
            tasks = [asyncio.create_task(model.agenerate([5 + n], 9, ignore_eos=True)) for n in range(8)]
            while len(model.engine.scheduler.requests) < 8 or not gate.steps:
                await asyncio.sleep(0.001)
            gate.allow(100)
            await asyncio.gather(*tasks)
        return gate.steps

    steps = asyncio.run(main())
    assert steps[1] == 8 and len(steps) <= 10


@pytest.mark.parametrize("kind", ["whole", "stream"])
def test_cancelling_a_task_ends_its_request_alone(model, kind):
    async def read():
        return (
            [x async for x in model.astream("a", **ENDLESS)]
            if kind == "stream"
            else await model.agenerate("a", **ENDLESS)
        )

    async def main():
        with Gate(model) as gate:
            task = asyncio.create_task(read())
            while not gate.steps:
                await asyncio.sleep(0.001)
            (request,), other = (
                model.engine.scheduler.requests,
                asyncio.create_task(model.agenerate("b", 5, 0)),
            )
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        assert await other == model.generate("b", 5, 0)
        return request

    assert asyncio.run(main()).finish_reason == "cancelled"


def test_leaving_a_stream_stops_the_work(model):
    steps = record_steps(model)

    async def main():
        async for _ in (stream := model.astream("a", **ENDLESS)):
            break
        await stream.aclose()
        return await stream.result()

    done = asyncio.run(main())
    assert done.finish_reason == "cancelled" and len(steps) < 300


def test_errors_reach_the_caller(model):
    with pytest.raises(llamapy.Error, match="out of range"):
        asyncio.run(model.agenerate([10**6]))
    nothing = dict.fromkeys(range(model.tokenizer.vocab_size), -float("inf"))
    with pytest.raises(llamapy.Error, match="rules out every token"):
        asyncio.run(model.astream("a", logit_bias=nothing).result())
