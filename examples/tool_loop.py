"""A full tool loop: the model asks for calls, and we run them and send back the results until it answers.

python examples/tool_loop.py [MODEL]
"""

import sys
from dataclasses import dataclass
from typing import Literal

import ingle

TEMPERATURES = {"Paris": 18, "Oslo": 7, "Cairo": 31}
MAX_ROUNDS = 3


def get_temperature(city: Literal["Paris", "Oslo", "Cairo"]) -> str:
    """Tells the temperature in a city now.

    Args:
        city: The city to look up.
    """
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


@dataclass
class Answer:
    city: str
    degrees_celsius: int


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tools = {tool.__name__: tool for tool in [get_temperature]}
    messages = [{"role": "user", "content": "What is the temperature in Oslo?"}]
    with ingle.load(source) as model:
        model.options = model.options.replace(tools=list(tools.values()), parallel_tool_calls=False, temperature=0)
        # A very small model must be told to start with a call, and the last round forbids calls so that the loop ends.
        for choice in ["required", *["auto"] * (MAX_ROUNDS - 2), "none"]:
            reply = model.chat(messages, tool_choice=choice, schema=Answer, max_tokens=200)  # a call, or the answer
            messages.append(reply.message)
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                result = tools[call.name](**call.arguments)
                print(f"{call.name}({call.arguments}) -> {result}")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(reply.parsed)


if __name__ == "__main__":
    main(*sys.argv[1:])
