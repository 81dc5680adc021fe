"""How often tool calls and structured output are right, on model-labelled requests. All systems are greedy.

  ingle          `chat` with its defaults
  unconstrained  the same prompt tokens with no constraint, read by the same parser
  llama-server   the same file with --jinja, through its OpenAI endpoint
  schema-hidden  `chat` with show_schema=False, on the requests that have a schema

The systems named by --systems are run. With --results, the others are reported from their answers in that file.

With some templates, such as SmolLM3's, llama-server returns calls as plain text. So that its parser alone does not
decide the comparison, the column llama-reread judges its answers after ingle's parser has read any such text.
"""

import argparse
import json
import statistics
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

import ingle
from benchmarks import schema_requests, tool_requests
from benchmarks.labels import is_right
from benchmarks.serving import started
from ingle.chat.format import ChatFormat

REQUESTS = tool_requests.REQUESTS + schema_requests.REQUESTS
SYSTEMS = "ingle", "unconstrained", "llama-server", "schema-hidden"
COLUMNS = *SYSTEMS, "llama-reread"
CONTEXT = 4096


class Runner:
    """Generates for a request with ingle, constrained or not."""

    def __init__(self, model, args):
        self.model = model
        self.sampling = {"temperature": 0, "max_tokens": args.max_tokens}
        self.thinking = {"thinking": False} if args.no_thinking else {}
        self.format = ChatFormat(model.tokenizer, model.template.source, None)

    def constrained(self, request, **options):
        return self.model.chat(request.prompt, **request.options, **self.thinking, **self.sampling, **options)

    def unconstrained(self, request):
        prepared = self.format.prepare(request.prompt, self.model.options.replace(**request.options, **self.thinking))
        return self.model.complete(prepared.token_ids, **self.sampling)

    def output(self, reply):
        """All that the model wrote before its end token, control tokens included."""
        return self.model.tokenizer.decode(reply.token_ids[: None if reply.finish_reason == "length" else -1])


def answer(text="", calls=(), output=""):
    return {"text": text, "calls": list(calls), "output": output}


def answer_of(reply, output):
    return answer(reply.text, [(call.name, call.arguments) for call in reply.tool_calls], output)


def ask_ingle(runner, system, request):
    try:
        if system == "unconstrained":
            output = runner.output(runner.unconstrained(request))
            switch = {"enable_thinking": False} if runner.thinking else {}
            reply = runner.model.template.parse(output, request.tools, **switch)
        else:
            reply = runner.constrained(request, **{"show_schema": False} if system == "schema-hidden" else {})
            output = runner.output(reply)
    except ingle.GrammarError as error:
        return answer(output=repr(error))
    return answer_of(reply, output)


def ask_peer(http, args, request):
    body = {"messages": [{"role": "user", "content": request.prompt}], "temperature": 0, "max_tokens": args.max_tokens}
    if request.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": request.schema}}
    else:
        body |= {"tools": request.tools, "parallel_tool_calls": True}
    if args.no_thinking:
        body["chat_template_kwargs"] = {"enable_thinking": False}
    response = http.post("/v1/chat/completions", json=body)
    if response.is_server_error:  # as when it cannot parse what the model wrote
        return answer(output=response.text)
    message = response.raise_for_status().json()["choices"][0]["message"]
    calls = []
    for call in message.get("tool_calls") or []:
        arguments = call["function"]["arguments"]
        with suppress(ValueError):
            arguments = json.loads(arguments)
        calls.append((call["function"]["name"], arguments))
    return answer(message["content"] or "", calls, json.dumps(message, ensure_ascii=False))


def reread(template, request, given):
    if given["calls"] or not request.tools:
        return given
    return answer_of(template.parse(given["text"], request.tools), given["output"])


@contextmanager
def asking(system, path, args):
    """Yields the system's function from a request to an answer."""
    if system == "llama-server":
        threads = ["-t", args.threads] if args.threads else []
        command = [args.peer / "llama-server", "-m", path, "--jinja", "-np", 1, "-c", CONTEXT, "--log-disable"]
        with started(command + threads) as (_, url), httpx.Client(base_url=url, timeout=None, trust_env=False) as http:
            yield partial(ask_peer, http, args)
    else:
        with ingle.load(path, threads=args.threads, context_length=CONTEXT) as model:
            yield partial(ask_ingle, Runner(model, args), system)


class Results:
    """Answers by system and request. The file has a line of JSON for each, and the latest counts.

    Answers are judged when they are reported, so a kept one is held to the same labels as a new one.
    """

    def __init__(self, file, setting):
        self.file, self.setting, self.answers = file, setting, defaultdict(dict)
        for line in file.read_text("utf-8").splitlines() if file and file.exists() else []:
            row = json.loads(line)
            if row["setting"] == setting:
                self.answers[row["system"]][row["key"]] = row["answer"]

    def add(self, system, request, given):
        self.answers[system][request.key] = given
        if self.file:
            row = {"setting": self.setting, "system": system, "key": request.key, "answer": given}
            with self.file.open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)

    def verdict(self, system, request):
        """Whether the answer is right, or None if there is none."""
        given = self.answers[system].get(request.key)
        return given and is_right(request, given["text"], given["calls"])


def print_counts(results, requests):
    systems = [system for system in COLUMNS if results.answers[system]]
    rows = defaultdict(list)
    for request in requests:
        rows[request.category].append(request)
    print(f"{'right':<10}", *(f"{system:>14}" for system in systems))
    for name, members in (rows | {"all": requests}).items():
        columns = ([results.verdict(system, request) for request in members] for system in systems)
        counts = (f"{column.count(True)}/{len(column) - column.count(None)}" for column in columns)
        print(f"{name:<10}", *(f"{count:>14}" for count in counts))


def print_losses(results, requests, rival):
    verdicts = [(results.verdict(rival, request), results.verdict("ingle", request)) for request in requests]
    if all(None in pair for pair in verdicts):
        return
    lost, won = verdicts.count((True, False)), verdicts.count((False, True))
    print(f"\nagainst {rival}, ingle alone is wrong on {lost} and alone is right on {won}")
    for request, pair in zip(requests, verdicts, strict=True):
        if pair == (True, False):
            print(f"- {request.category}: {request.prompt!r}")
            for system in (rival, "ingle"):
                print(f"    {system:>13}: {results.answers[system][request.key]['output']!r}")


def accuracy(requests, args):
    cold = ingle.Model(args.model)
    setting = f"{cold.path.name}, thinking {'off' if args.no_thinking else 'as by default'}, {args.max_tokens} tokens"
    results = Results(args.results, setting)
    for system in args.systems:
        wanted = [request for request in requests if request.schema or system != "schema-hidden"]
        if args.resume:
            wanted = [request for request in wanted if request.key not in results.answers[system]]
        if wanted:
            with asking(system, cold.path, args) as ask:
                for request in wanted:
                    results.add(system, request, ask(request))
    peer = results.answers["llama-server"]
    read = {one.key: reread(cold.template, one, peer[one.key]) for one in requests if one.key in peer}
    if any(given["calls"] != peer[key]["calls"] for key, given in read.items()):
        results.answers["llama-reread"] = read
    print(setting)
    print_counts(results, requests)
    for rival in COLUMNS[1:]:
        print_losses(results, requests, rival)


def print_ratio(name, pairs):
    """Each pair is a constrained reply and an unconstrained one."""
    ratios = [held.metrics.tokens_per_second / free.metrics.tokens_per_second for held, free in pairs]
    if len(ratios) < 2:
        print(f"{name}: too few pairs")
        return
    held, free = (sum(reply.metrics for reply in side).tokens_per_second for side in zip(*pairs, strict=True))
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    spread = f"{len(pairs)} pairs: median {median:.3f}, quartiles {low:.3f} and {high:.3f}"
    print(f"{name}: {held:.1f} tokens/s, unconstrained {free:.1f}, ratio {held / free:.3f} ({spread})")


def speed(requests, args):
    """Text that a constraint fixes takes fewer steps, which flatters it. Replies without a call have no such text."""
    pairs = []
    with ingle.load(args.model, threads=args.threads, context_length=CONTEXT, speculate=False) as model:
        runner = Runner(model, args)
        for index, request in enumerate(requests):
            runner.constrained(request)  # so that both sides find the prompt cached
            for turn in range(args.rounds):
                step = -1 if (index + turn) % 2 else 1
                held, free = [run(request) for run in (runner.constrained, runner.unconstrained)[::step]][::step]
                if held.metrics.tokens_per_second and free.metrics.tokens_per_second:
                    pairs.append((held, free))
    same = [(held, free) for held, free in pairs if held.token_ids == free.token_ids]
    print("constrained decoding, with forced tokens counted as generated (target 0.95)")
    print_ratio("all requests", pairs)
    print_ratio("identical tokens", same)
    print_ratio("identical, calls", [pair for pair in same if pair[0].tool_calls])
    print_ratio("identical, schemas", [pair for pair in same if pair[0].parsed is not None])
    print_ratio("identical, free text", [pair for pair in same if not pair[0].tool_calls and pair[0].parsed is None])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="a GGUF file, or any other source")
    parser.add_argument("--peer", type=Path, help="llama.cpp's bin folder")
    parser.add_argument("--systems", nargs="*", choices=SYSTEMS, default=SYSTEMS[:2], help="none only reports")
    parser.add_argument("--category", nargs="+", choices=sorted({request.category for request in REQUESTS}))
    parser.add_argument("--sample", type=int, metavar="N", help="only N requests, evenly spread")
    parser.add_argument("--no-thinking", action="store_true")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--results", type=Path, help="a JSON Lines file that keeps the answers")
    parser.add_argument("--resume", action="store_true", help="skip the requests that a system has answered there")
    parser.add_argument("--speed", action="store_true", help="measure the rate of decoding instead")
    parser.add_argument("--rounds", type=int, default=2, help="how often --speed times each request")
    args = parser.parse_args()
    if "llama-server" in args.systems and not args.peer:
        parser.error("llama-server needs --peer")

    requests = [request for request in REQUESTS if not args.category or request.category in args.category]
    if args.sample and args.sample < len(requests):
        requests = [requests[index * len(requests) // args.sample] for index in range(args.sample)]
    (speed if args.speed else accuracy)(requests, args)


if __name__ == "__main__":
    main()
