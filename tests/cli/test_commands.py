import json
import re

import pytest

import redraft
from redraft import SamplingParams
from redraft.runtime.params import CONSTRAINTS
from tests.support import engines, surface, tiny
from tests.support.cli import redraft_command
from tests.support.frozen import RELEASES, surface_of
from tests.support.training import first_draft_acceptance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It recites, and answers a chat with "ABC..."."""
    root = tmp_path_factory.mktemp("cli")
    engines.engine_for(tiny.reciting_model({tiny.TURN: ord("A")}), root, sharpness=50).close()
    return root / "engine"


def test_run_streams_text_and_keeps_the_figures_off_standard_output(folder):
    status, out, err = redraft_command("run", folder, "--prompt", "hi", "--max-tokens", 5)
    assert (status, out) == (0, "ABCDE\n")
    assert "5 tokens (length)" in err and "tokens per step" in err


def test_the_prompt_may_be_the_second_word(folder):
    assert redraft_command("run", folder, "a", "--raw", "--max-tokens", 2).out == "bc\n"


@pytest.mark.parametrize("command", [[], ["run"], ["serve"], ["build"]])
def test_h_is_help(command):
    short, long = redraft_command(*command, "-h"), redraft_command(*command, "--help")
    assert short == long and short.status == 0 and ("--kv-cache" in short.out) == bool(command)


def test_a_system_message_begins_each_chat(folder, monkeypatch):
    seen, stream = [], redraft.Engine.stream
    monkeypatch.setattr(
        redraft.Engine, "stream", lambda *call: seen.append(call[1]) or stream(*call)
    )
    flags = ("--system", "S", "--max-tokens", 1)
    redraft_command("run", folder, *flags, stdin=b"a\nb\n/new\nc\n", terminal=True)
    assert ["".join(turn["content"] for turn in chat) for chat in seen] == ["Sa", "SaAb", "Sc"]
    assert {chat[0]["role"] for chat in seen} == {"system"}


def test_a_system_message_is_for_the_records_that_have_none(folder, tmp_path):
    records = [{"prompt": "a"}, {"prompt": "a", "system": "b"}, {"prompt": [1]}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    out = redraft_command("run", folder, "--prompts", path, "--system", "12345", "--max-tokens", 1)
    given, own, ids = map(json.loads, out.out.splitlines())
    assert (given["stats"]["prompt_tokens"], own["stats"]["prompt_tokens"]) == (9, 5)
    assert "--system needs a chat" in ids["error"]


def test_a_system_message_needs_a_chat_template(model, tmp_path):
    tiny.byte_tokenizer(None).save_pretrained(tiny.save(model, tmp_path / "m", tokenizer=False))
    out = engines.build(tmp_path / "m", tmp_path / "e", "torch")
    assert "--system needs a chat template" in redraft_command("run", out, "a", "--system", "b").err


@pytest.mark.parametrize("piped", [b"x\na", b"x\na\n", b"\xef\xbb\xbfx\r\na\r\n", b"\n\na\n"])
def test_a_piped_prompt(folder, piped):
    answer = json.loads(
        redraft_command("run", folder, "--raw", "--json", "--max-tokens", 2, stdin=piped).out
    )
    assert (answer["text"], answer["stats"]["prompt_tokens"]) == ("bc", 3)


def test_every_control_is_a_flag(folder, monkeypatch):
    wanted = SamplingParams(
        max_tokens=9, min_tokens=2, temperature=0.5, top_k=7, top_p=0.8, min_p=0.1, seed=0,
        stop=["x,y", "z"], stop_token_ids=[3, 4, 5], ignore_eos=True, repetition_penalty=1.1,
        frequency_penalty=0.2, presence_penalty=-0.3, logit_bias={6: -1.5, 7: 2}, logprobs=2,
        banned_token_ids=[8], force_eos=True, tree_size=3, prompt_logprobs=1,
        skip_special_tokens=False, include_stop_str_in_output=True,
    )  # fmt: skip
    unset = {
        name for name, value in vars(SamplingParams()).items() if getattr(wanted, name) == value
    }
    # A constraint or a thinking budget excludes some of the others.
    assert unset == {*CONSTRAINTS, "thinking_token_budget", "logits_processors"}
    flags = (
        "--no-skip-special-tokens --include-stop-str-in-output "
        "--max-tokens 9 --min-tokens 2 --temperature 0.5 --top-k 7 --top-p 0.8 --min-p 0.1 "
        "--seed 0 --stop x,y --stop z --stop-token-ids 3,4 --stop-token-ids 5 --ignore-eos "
        "--repetition-penalty 1.1 --frequency-penalty 0.2 --presence-penalty -0.3 --logprobs 2 "
        "--logit-bias 6=-1.5,7=2 --banned-token-ids 8 --force-eos --tree-size 3 "
        "--prompt-logprobs 1"
    )
    seen, stream = [], redraft.Engine.stream
    monkeypatch.setattr(
        redraft.Engine, "stream", lambda *call: seen.append(call[2]) or stream(*call)
    )
    status, out, _ = redraft_command("run", folder, "--prompt", "hi", *flags.split())
    assert (status, seen) == (0, [wanted]) and "Log-probabilities" in out


def test_drafted_tokens_are_coloured(folder):
    arguments = ("run", folder, "--prompt", "hi", "--max-tokens", 6, "--show-drafts")
    out = redraft_command(*arguments, "--tree-size", 3).out
    assert re.findall("\x1b\\[32m(.)\x1b\\[0m", out) == list("BCEF")
    assert redraft_command(*arguments, "--no-speculation").out == "ABCDEF\n"


def test_the_models_text_cannot_steer_a_terminal(folder):
    arguments = ("run", folder, "--raw", "--prompt", "\x1a", "--max-tokens", 1)
    assert redraft_command(*arguments, terminal=True).out == "\\x1b\n"
    assert redraft_command(*arguments).out == "\x1b\n"


def test_text_that_the_locale_cannot_encode_is_spelt_out(folder):
    arguments = ("run", folder, "--raw", "--prompt", "\x7f", "--max-tokens", 1)
    assert redraft_command(*arguments, encoding="ascii")[:2] == (0, "\\ufffd\n")


def test_a_terminal_with_no_prompt_is_a_chat_that_remembers(folder):
    typed = b"\n".join([b"a" * 30, b"", b"b" * 30, b"/new", b"b" * 30, b""])
    status, out, err = redraft_command("run", folder, "--max-tokens", 3, stdin=typed, terminal=True)
    assert (status, out.count("ABC")) == (0, 2)
    assert err.count("Error: The prompt has 67 tokens") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "empty"),
        ([], "empty"),
        (["a", "--prompt", "b"], "Drop one"),
        (["a", "--system", "b", "--raw"], "Drop one"),
        (["--prompt", "a", "--top-p", "0"], "top_p"),
        (["--prompt", "a", "--logit-bias", "5"], "ID=BIAS"),
        (["--prompt", "a", "--stop-token-ids", "x"], "--stop-token-ids"),
        (["--prompt", "a", "--tree-size", "99"], "max_nodes"),
        (["--prompt", "a", "--tree-size", "2", "--no-speculation"], "Drop one"),
    ],
)
def test_a_mistake_gets_one_line(folder, arguments, message):
    status, out, err = redraft_command("run", folder, *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


def test_a_name_in_an_error_stays_text():
    assert "[red]\\x1b[2J is not an engine" in redraft_command("inspect", "[red]\x1b[2J").err


def test_build_ends_with_the_next_command_and_inspect_shows_the_recipe(checkpoint, tmp_path):
    out = tmp_path / "my engine"
    flags = "--backend torch --dtype float16 --quantize int8 --max-batch-size 3 --max-seq-len 40"
    flags += " --max-nodes 5"
    status, _, err = redraft_command("build", checkpoint, "--out", out, *flags.split())
    assert status == 0 and f"Next: redraft run '{out}'" in err
    shown = " ".join(redraft_command("inspect", out).out.split())
    for fact in (
        "quantize int8",
        "max_seq_len 40",
        "spec_decoding_mask bool [batch, 5, 5]",
        "past_key_value_{0..1} float16",
    ):
        assert fact in shown
    assert (
        json.loads(redraft_command("inspect", out, "--json").out)["recipe"]["max_batch_size"] == 3
    )


def test_train_reports_what_to_expect(checkpoint, tmp_path):
    drafter = tmp_path / "d"
    flags = ("--out", drafter, "--tokens", 3000, "--epochs", 4)
    status, out, _ = redraft_command("train", checkpoint, *flags)
    assert status == 0 and f"--drafter {drafter}" in out
    # An untrained drafter gets about 3% in both.
    assert int(re.search(r"acceptance by depth: (\d+)%", out)[1]) > 30
    assert first_draft_acceptance(engines.build(checkpoint, tmp_path / "e", "torch", drafter)) > 0.2


def test_a_new_engines_json_has_the_keys_that_a_released_one_had(engine_folder):
    shown = json.loads(redraft_command("inspect", engine_folder, "--json").out)
    found = {*surface.keys("redraft inspect --json", shown)}
    lines = surface_of(RELEASES[0])
    assert {line for line in lines if line.startswith("redraft inspect --json: .")} <= found
    assert shown["format_version"] == 3
    layer = shown["step"]["decoder"]["layers"][0]
    assert (layer["attention"]["kv_heads"], layer["mlp"]["size"]) == (2, 96)
