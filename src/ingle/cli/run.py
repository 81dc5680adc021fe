"""`ingle run`."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from ingle import Error, InvalidRequestError, Options, Reply
from ingle.cli import answers, files, terminal
from ingle.cli.flags import NO_MODEL_FLAGS, NO_OPTION_FLAGS, ModelFlags, OptionFlags, Source, Switch

InputFile = Annotated[Path | None, Parameter(allow_leading_hyphen=True)]


def run(
    model: Source,
    prompt: str | None = None,
    /,
    *,
    prompt_file: InputFile = None,
    messages: InputFile = None,
    system: str | None = None,
    raw: Switch = False,
    json: Switch = False,
    stats: Switch = False,
    option_flags: OptionFlags = NO_OPTION_FLAGS,
    config: ModelFlags = NO_MODEL_FLAGS,
) -> None:
    """Answer a prompt, or chat in the terminal.

    Args:
        prompt: Piped input is appended. With no prompt at all, a chat begins.
        prompt_file: A text file to append to the prompt.
        messages: A JSON or JSON Lines file of earlier messages.
        system: The system message.
        raw: Continue the text as it is, without the chat template.
        json: Print the whole reply as one JSON object.
        stats: Print token counts and speeds on stderr.
    """
    history: list[Any] = [] if system is None else [{"role": "system", "content": system}]
    history += files.read_list(messages, "messages") if messages else []
    inputs = [path for path in (prompt_file, files.STDIN if files.stdin_is_piped() else None) if path]
    interactive = prompt is None and not inputs and not messages
    texts = [files.read_prose(path) for path in inputs]
    text = "\n\n".join(filter(None, [prompt, *(texts if raw else map(str.rstrip, texts))]))
    if raw and history:
        raise InvalidRequestError("--raw uses no chat template, so it cannot take --system or --messages")
    if interactive and (raw or json):
        raise InvalidRequestError("--raw and --json need a prompt")
    if not (interactive or messages or (text if raw else text.strip())):
        raise InvalidRequestError("the prompt is empty")

    with config.open(model) as loaded:
        loaded.options = option_flags.over(loaded.options)
        if not json and (loaded.options.n > 1 or loaded.options.logprobs is not None):
            raise InvalidRequestError("--n and --logprobs need --json")
        loaded.warm()
        loaded.activate()
        if interactive:
            from ingle.cli.chat import Chat  # line editing takes long to import

            return Chat(loaded, system, stats).run()
        history += [{"role": "user", "content": text}] if text.strip() else []
        with loaded.stream_complete(text) if raw else loaded.stream_chat(history) as stream:
            reply = stream.reply if json else answers.show(stream)
        if json:
            terminal.say_json(reply.to_dict())
        if stats:
            answers.show_stats(reply)
        return _check_whole(reply, loaded.options)


def _check_whole(reply: Reply, options: Options) -> None:
    """A script that asked for a schema, a pattern, a grammar or a call must not go on with half of one."""
    must_call = bool(options.tools) and options.tool_choice not in ("auto", "none")
    if not must_call and all(option is None for option in (options.schema, options.regex, options.grammar)):
        return
    for choice in reply.choices:
        if choice.finish_reason == "length":
            limit = "the context is full" if choice.context_full else "--max-tokens was reached"
            raise Error(f"the answer is incomplete, because {limit}")
        if options.schema is not None and choice.stop_string is not None:
            raise Error("the answer may be incomplete, because a --stop string ended it")
