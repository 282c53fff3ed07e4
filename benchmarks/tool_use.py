"""How often a model, in a plain tool loop, calls the right function and uses its result.

The tasks were written by a model. Each answer is made up, so it can only come from the function.
"""

import argparse
from collections.abc import Callable
from typing import Any, Literal

import llamapy

MAX_TURNS, MAX_TOKENS = 3, 400


def stock_price(ticker: str) -> str:
    """The latest price of a share, in dollars."""
    return {"ACME": "318.42", "GLOB": "57.19", "NOVA": "904.75"}[ticker.upper()]


def order_status(order_id: int) -> str:
    """Where an order is now."""
    return {1042: "held at the depot in Tilburg", 77: "delivered to Okafor", 9315: "on a ship near Malta"}[
        order_id
    ]


def convert_currency(
    amount: float, source: Literal["EUR", "USD", "JPY"], target: Literal["EUR", "USD", "JPY"]
) -> str:
    """Convert an amount of money at today's rate."""
    rates: dict[Any, str] = {
        (50, "EUR", "USD"): "61.35",
        (200, "USD", "EUR"): "162.98",
        (3000, "JPY", "USD"): "23.71",
    }
    return rates[amount, source, target]


def phone_extension(first_name: str) -> str:
    """The phone extension of a colleague."""
    return {"priya": "4471", "tomas": "2096", "mei": "8853"}[first_name.lower()]


def next_train(origin: str, destination: str) -> str:
    """When the next train leaves."""
    times = {("lyon", "geneva"): "11:47", ("porto", "braga"): "09:23", ("kyoto", "nara"): "10:58"}
    return times[origin.lower(), destination.lower()]


def room_temperature(room: Literal["kitchen", "bedroom", "garage"]) -> str:
    """Read a room's thermometer, in degrees Celsius."""
    return {"kitchen": "23.6", "bedroom": "18.9", "garage": "7.4"}[room]


TOOLS: list[Callable[..., str]] = [
    stock_price,
    order_status,
    convert_currency,
    phone_extension,
    next_train,
    room_temperature,
]
TASKS = {  # with what the answer must hold
    "What is ACME trading at?": ["318.42"],
    "Give me the share price for the ticker GLOB.": ["57.19"],
    "I own some NOVA stock. What's one share worth now?": ["904.75"],
    "Where is order 1042?": ["Tilburg"],
    "Has order number 77 arrived, and who took it?": ["Okafor"],
    "My order 9315 is late. Can you track it?": ["Malta"],
    "How much is 50 euros in US dollars today?": ["61.35"],
    "Convert 200 USD to EUR.": ["162.98"],
    "A meal costs 3000 yen. What is that in dollars?": ["23.71"],
    "What's Priya's extension?": ["4471"],
    "I need to ring Tomas. Which extension do I dial?": ["2096"],
    "Look up the phone extension of Mei.": ["8853"],
    "When is the next train from Lyon to Geneva?": ["11:47"],
    "I'm in Porto and want to get to Braga by train. When can I leave?": ["9:23"],
    "Next departure to Nara from Kyoto?": ["10:58"],
    "How warm is the kitchen?": ["23.6"],
    "Is it cold in the garage? Give me the number.": ["7.4"],
    "Check the temperature in the bedroom.": ["18.9"],
    "What are the prices of ACME and GLOB?": ["318.42", "57.19"],
    "Tell me Mei's extension and the temperature of the kitchen.": ["8853", "23.6"],
}


def run(call: llamapy.ToolCall) -> str:
    function = next(tool for tool in TOOLS if tool.__name__ == call.name)
    try:
        return function(**call.arguments)
    except KeyError:
        return "not found"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--think", action=argparse.BooleanOptionalAction)
    options = parser.parse_args()
    model = llamapy.load(options.model, quantize="q8_0")
    chats: dict[str, list[dict[str, Any]]] = {task: [{"role": "user", "content": task}] for task in TASKS}
    going, answers = list(TASKS), dict.fromkeys(TASKS, "")
    for _ in range(MAX_TURNS):
        batch = [chats[task] for task in going]
        if not batch:
            break
        replies = model.chat(batch, MAX_TOKENS, temperature=0, tools=TOOLS, think=options.think)
        for task, done in zip(list(going), replies, strict=True):
            results = [{"role": "tool", "tool_call_id": x.id, "content": run(x)} for x in done.tool_calls]
            chats[task] += [done.message, *results]
            if not results:
                answers[task] = done.text
                going.remove(task)

    def holds(text: str, task: str) -> bool:
        return all(part in text for part in TASKS[task])

    called = [x for x in TASKS if holds(str([m for m in chats[x] if m["role"] == "tool"]), x)]
    answered = [task for task in called if holds(answers[task], task)]
    for task in TASKS.keys() - answered:
        print(f"missed: {task} {chats[task][1:]!r:.400}")
    print(
        f"Of {len(TASKS)} tasks, {len(called)} had the right calls, and {len(answered)} the right answer too."
    )


if __name__ == "__main__":
    main()
