import json

from openai.types.chat import ChatCompletion


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answers(path):
    bodies = (ChatCompletion.model_validate(row["response"]["body"]) for row in results(path))
    return [body.choices[0].message.content for body in bodies]
