import json

import pytest

import ingle
from tests.scripted import write_file


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "1"),
        ("temperature", 10**400),
        ("top_k", -1),
        ("top_p", 1.1),
        ("min_p", 2),
        ("repeat_penalty", 0),
        ("logit_bias", {"x": 1}),
        ("logit_bias", {1: "x"}),
        ("logit_bias", {"9" * 5000: 1}),
        ("logit_bias", [1]),
        ("logit_bias", {10**6: 1}),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", [1]),
        ("stop", ["x"] * 1000),
        ("stop", "x" * 10_000),
        ("stop_token_ids", [10**6]),
        ("stop_token_ids", 5),
        ("ignore_eos", "yes"),
        ("n", 0),
        ("n", 10**6),
        ("logprobs", 1000),
        ("timeout", 0),
        ("schema", "{}"),
        ("regex", 1),
        ("tools", {}),
        ("max_token", 5),
        ("thinking", True),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_wrong_option_is_named(load, name, value):
    with pytest.raises(ingle.InvalidRequestError, match=name):
        load().complete("hi", **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ({"regex": "a", "grammar": "b"}, "regex and grammar"),
        ({"lora": {"missing": 1}}, "missing"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_options_that_do_not_go_together(load, options, message):
    with pytest.raises(ingle.InvalidRequestError, match=message):
        load().complete("hi", **options)


@pytest.mark.parametrize(
    "config",
    [
        {"threads": 0},
        {"thread": 1},
        {"device": "tpu"},
        {"gpu_layers": 3},
        {"mlock": 1},
        {"adapters": {"a": 1}},
        {"draft": 1},
        {"dialect": "x"},
    ],
)
def test_a_wrong_config_key_is_named(scripted_file, config):
    with pytest.raises(ingle.InvalidRequestError, match=next(iter(config))):
        ingle.Model(scripted_file, **config)


def test_a_call_overrides_single_fields_of_the_models_options(load):
    model = load()
    model.options = model.options.replace(max_tokens=3, logit_bias={65: 100})
    assert model.complete("x").text == "AAA"
    assert model.complete("x", max_tokens=2, logit_bias=None).text == "AA"
    assert model.complete("x", max_tokens=None, stop="AAAAA", include_stop=True).text == "AAAAA"


def test_defaults_come_from_the_file(load, tmp_path, caplog):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.mirostat": 2}
    model = load(path=write_file(tmp_path / "m.gguf", **keys))
    model.unload()
    model.warm()
    assert model.options == ingle.Options(temperature=0.6, top_k=20, top_p=0.95)
    assert caplog.text.count("mirostat") == 1


def test_json_round_trip():
    options = ingle.Options(stop="a", logit_bias={3: -1}, seed=4, schema={"type": "object"})
    assert ingle.Options.from_json(json.dumps(options.to_dict())) == options
    for wrong in ("[]", "{", b"\xff", "[" * 100_000):
        with pytest.raises(ingle.InvalidRequestError):
            ingle.Options.from_json(wrong)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generation_config(tmp_path, encoding):
    config = {"do_sample": False, "repetition_penalty": 1.1, "eos_token_id": 2, "max_new_tokens": 9, "pad_token_id": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    expected = ingle.Options(temperature=0, repeat_penalty=1.1, stop_token_ids=[2], max_tokens=9)
    assert ingle.Options.from_generation_config(tmp_path) == expected


def test_a_generation_config_that_needs_beams_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"num_beams": 4}')
    with pytest.raises(ingle.InvalidRequestError, match="num_beams"):
        ingle.Options.from_generation_config(tmp_path / "config.json")
