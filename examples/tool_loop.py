"""A full tool loop: the model asks for calls, and we run them and send back the results until it answers.

python examples/tool_loop.py [MODEL]
"""

import sys
from typing import Literal

import ingle

TEMPERATURES = {"Paris": 18, "Oslo": 7, "Cairo": 31}
MAX_ROUNDS = 4


def get_temperature(city: Literal["Paris", "Oslo", "Cairo"]) -> str:
    """Tells the temperature in a city now.

    Args:
        city: The city to look up.
    """
    return f"It is {TEMPERATURES[city]} degrees Celsius in {city}."


def main(source: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tools = {tool.__name__: tool for tool in [get_temperature]}
    messages = [{"role": "user", "content": "What is the temperature in Oslo?"}]
    # A very small model must be told to start with a call. The last round forbids calls, so the loop ends.
    choices = ["required", *["auto"] * (MAX_ROUNDS - 2), "none"]
    with ingle.load(source) as model:
        for choice in choices:
            reply = model.chat(messages, tools=list(tools.values()), tool_choice=choice, temperature=0, max_tokens=200)
            messages.append(reply.message)
            for call in reply.tool_calls:
                result = tools[call.name](**call.arguments)
                print(f"{call.name}({call.arguments}) -> {result}")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not reply.tool_calls:
                break
    print(reply.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
