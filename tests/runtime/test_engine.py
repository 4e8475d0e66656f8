"""The Engine's manners: refusals, streams that end badly, threads, and damaged folders."""

import json
import math
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import redraft
from redraft import RedraftError, SamplingParams
from redraft.format.manifest import Manifest
from redraft.format.sizes import buffer_bytes, cache_bytes
from redraft.runtime.request import Request
from redraft.runtime.worker import memory
from redraft.runtime.worker.device import Cpu
from tests.support import engines, reference, tiny
from tests.support.cli import redraft_command

PROMPTS = tiny.random_prompts([3, 20, 7, 35, 11, 2])
PARAMS = SamplingParams(
    max_tokens=25, temperature=0.8, seed=1, frequency_penalty=0.5, ignore_eos=True
)


@pytest.fixture(scope="module")
def expected(model):
    return [reference.generate(model, prompt, PARAMS) for prompt in PROMPTS]


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def test_every_form_of_prompt(reciter):
    params = SamplingParams(max_tokens=2)
    results = reciter.generate(["xa", [120, 97], np.array([97]), (97,)], params)
    assert [(r.text, r.stats.prompt_tokens) for r in results] == [
        ("bc", 2),
        ("bc", 2),
        ("bc", 1),
        ("bc", 1),
    ]
    assert [r.text for r in reciter.generate("xa", params)] == ["bc"]
    (chat,) = reciter.generate([[{"role": "user", "content": "hi"}]], params)
    assert (chat.token_ids, chat.stats.prompt_tokens) == ([tiny.TURN + 1, tiny.TURN + 2], 4)
    assert chat.stats.time_to_first_token > 0 and chat.stats.tokens_per_second > 0
    assert reciter.generate([]) == []


def test_chunks_say_which_tokens_were_drafted(reciter):
    chunks = list(reciter.stream("a", SamplingParams(max_tokens=6, tree_size=3)))
    assert [chunk.drafted for chunk in chunks] == [False, True, True, False, True, True]
    assert chunks[-1].stats.steps == 2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ("a" * 64, "64 tokens.*max_seq_len of 64"),
        ("a" * 10**7, "10,000,000 characters"),
        ([1, 288], "token id 288, outside the vocabulary"),
        ([-1], "token id -1, outside"),
        ([1.5], "not a token id"),
        (7, r"\[ids\]"),
        ({"role": "user", "content": "hi"}, r"\[messages\]"),
        ([{"role": "user"}], "a role and a content"),
        ("\ud800", "not valid Unicode"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_refused_before_any_work(reciter, monkeypatch, prompt, message):
    monkeypatch.setattr(engines.executor_of(reciter), "launch", None)
    with pytest.raises(RedraftError, match=f"Prompt 1: .*{message}"):
        reciter.generate(["fine", prompt])
    with pytest.raises(RedraftError, match=message):
        reciter.stream(prompt)


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (-0.1, math.nan, math.inf, "1", None)),
        *({"top_p": value} for value in (0, 1.1, math.nan)),
        *({"top_k": value} for value in (-2, 1.5, True)),
        *({"stop": value} for value in ("", ["a", ""], [1], 5, ["a"] * 65, "a" * 1025)),
        *(
            {"logit_bias": value}
            for value in ({288: 1}, {-1: 1}, {1: math.nan}, {1: 101}, {"1": 1}, [1])
        ),
        *({"banned_token_ids": value} for value in (range(288), [288], 5, "12")),
        *({"tree_size": value} for value in (0, engines.MAX_NODES + 1)),
        {"min_p": 2},
        {"max_tokens": 0},
        {"min_tokens": 5, "max_tokens": 4},
        {"min_tokens": 64},
        {"min_tokens": 1, "banned_token_ids": set(range(288)) - {tiny.END}},
        {"force_eos": True, "banned_token_ids": [tiny.END]},
        {"stop_token_ids": [288]},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"presence_penalty": -math.inf},
        {"logprobs": 21},
        {"seed": 2**64},
        {"ignore_eos": "no"},
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_setting_is_refused_by_name_before_any_work(reciter, monkeypatch, settings):
    monkeypatch.setattr(engines.executor_of(reciter), "launch", None)
    with pytest.raises(RedraftError, match=next(iter(settings))):
        reciter.generate("a", SamplingParams(**settings))


def test_params_must_match_the_prompts(reciter):
    with pytest.raises(RedraftError, match="2 prompts and 1 SamplingParams"):
        reciter.generate(["a", "b"], [PARAMS])
    with pytest.raises(RedraftError, match="must be a redraft.SamplingParams"):
        reciter.generate("a", {"max_tokens": 3})


def test_abandoned_streams_free_their_slots(engine, expected):
    for _ in range(3 * engines.BATCH):
        next(engine.stream(PROMPTS[0], SamplingParams(ignore_eos=True, tree_size=1)))
    assert [r.token_ids for r in engine.generate(PROMPTS[:1], PARAMS)] == expected[:1]
    assert len(engines.core_of(engine)._live) <= 1


def test_cancelled_requests_do_not_pile_up_behind_one_that_waits(reciter):
    core, params = engines.core_of(reciter), SamplingParams(tree_size=1)
    streams = []
    for index in range(engines.BATCH + 31):
        streams.append(core.add(Request([1], params)))
        core.step()
        if index > engines.BATCH:
            core.abort(streams[-1])
    assert len(core._scheduler.waiting) == 2
    for stream in streams:
        core.abort(stream)


def test_more_open_streams_than_slots(engine, expected):
    rounds = zip(*(engine.stream(prompt, PARAMS) for prompt in PROMPTS), strict=True)
    assert [tokens_of(chunks) for chunks in zip(*rounds, strict=True)] == expected


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("calls", [1, 2, 5])
def test_a_step_that_fails_spares_the_other_requests(engine, expected, monkeypatch, failure, calls):
    bystander = engine.stream(PROMPTS[0], PARAMS)
    first, executor, left = next(bystander), engines.executor_of(engine), iter(range(calls - 1))

    def launch(profile, tensors, launch=executor.launch):
        launch(profile, tensors)
        if next(left, None) is None:
            name = next(name for name in tensors if name.startswith("past_key"))
            tensors[name][:, :, 0] = math.nan
            raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(executor, "launch", launch)
        engine.generate(PROMPTS[1:3], PARAMS)
    assert tokens_of([first, *bystander]) == expected[0]
    assert [r.token_ids for r in engine.generate(PROMPTS, PARAMS)] == expected


def test_ctrl_c_keeps_the_results_that_had_finished(reciter, monkeypatch):
    core, steps = engines.core_of(reciter), iter(range(10))

    def step(step=core.step):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        step()

    monkeypatch.setattr(core, "step", step)
    with pytest.raises(KeyboardInterrupt) as caught:
        reciter.generate([*"aAm"], [SamplingParams(max_tokens=n, tree_size=1) for n in (50, 2, 1)])
    assert [result and result.text for result in caught.value.results] == [None, "BC", "n"]


def test_threads_share_an_engine(engine, expected):
    def work(index):
        if index % 2:
            return tokens_of(engine.stream(PROMPTS[index % 6], PARAMS))
        return engine.generate([PROMPTS[index % 6]], PARAMS)[0].token_ids

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(12))) == expected * 2


@pytest.mark.parametrize(
    "controls",
    [
        {},
        {
            "temperature": 0.1,
            "top_k": 5,
            "top_p": 0.9,
            "min_p": 0.1,
            "logprobs": 2,
            "presence_penalty": 0.1,
        },
    ],
    ids=["greedy", "every stage"],
)
@pytest.mark.parametrize("cache", ["linear", "paged"])
def test_non_finite_logits_end_only_the_request_that_meets_them(backend, tmp_path, controls, cache):
    model = tiny.reciting_model()
    drafter = tiny.save_bigram_drafter(model, tmp_path / "drafter", 50)
    with torch.no_grad():
        model.model.embed_tokens.weight[ord("g")] = math.nan
    params = SamplingParams(max_tokens=10, tree_size=engines.MAX_NODES, **controls)
    with engines.engine_for(model, tmp_path, backend, drafter, kv_cache=cache) as engine:
        with pytest.raises(
            RedraftError, match="Prompt 1: .*not finite.*Check the checkpoint"
        ) as caught:
            engine.generate(["A", "a", "m", "g", "0", "B"], params)
        texts = [result and result.text for result in caught.value.results]
        assert texts == ["BCDEFGHIJK", None, "nopqrstuvw", None, "123456789:", "CDEFGHIJKL"]

        shown = []
        with pytest.raises(RedraftError, match="not finite after 6"):
            shown.extend(chunk.text for chunk in engine.stream("a", params))
        assert "".join(shown) == "bcdefg"

        # Here "g" is only ever a wrong guess, which must not end the request.
        banned = {"max_tokens": 8, "banned_token_ids": [ord("g")], "seed": 0, **controls}
        plain, guessed = (
            engine.generate("d", SamplingParams(**banned, tree_size=n))[0] for n in (1, 8)
        )
        assert guessed.token_ids == plain.token_ids


def test_inference_mode_makes_no_difference(engine_folder, expected):
    with torch.inference_mode():
        engine = redraft.Engine(engine_folder)
        assert engine.generate(PROMPTS[:1], PARAMS)[0].token_ids == expected[0]
    assert engine.generate(PROMPTS[:1], PARAMS)[0].token_ids == expected[0]


def test_a_cache_too_large_for_memory_names_the_settings(engine_folder):
    with pytest.raises(MemoryError):
        Cpu().zeros([2**60], torch.uint8)
    with (
        mock.patch.object(Cpu, "zeros", side_effect=MemoryError),
        pytest.raises(RedraftError, match="does not fit in memory.*--max-batch-size"),
    ):
        redraft.Engine(engine_folder)


PAGED = {"kv_cache": "paged", "cache_memory": 1e-3}


@pytest.mark.parametrize(
    ("options", "share_of_cache", "scratch", "advice"),
    [
        ({}, 0.8, 0, "lower --max-batch-size from 4 to 3 or lower --max-seq-len from 64 to 51"),
        ({}, 0.1, 0, "Rebuild it, and lower --max-seq-len from 64 to 6"),
        ({}, -1, 0, "use --quantize"),
        (PAGED, 0.6, 0, "lower --cache-memory to 0.0006"),
        ({}, 100, 300, "Rebuild it, and lower --max-batch-size from 4 to 1."),
        (PAGED, 10, 16, "Rebuild it, and lower --max-batch-size from 4 to 2."),
        ({}, 1, 300, "lower both --max-batch-size and --max-seq-len"),
    ],
)
def test_the_advice_says_by_how_much(
    checkpoint, tmp_path, options, share_of_cache, scratch, advice
):
    manifest = Manifest.read(engines.build(checkpoint, tmp_path / "e", "torch", **options))
    cache, others = cache_bytes(manifest), buffer_bytes(manifest)
    free = (manifest.weight_bytes + others + share_of_cache * cache) / 0.9
    assert advice in str(memory.out_of_memory(manifest, tmp_path, free, scratch * cache))


def test_a_terminal_shows_a_bar_for_several_prompts(reciter, capsys, monkeypatch):
    def shown(prompts, **options):
        reciter.generate(prompts, SamplingParams(max_tokens=2), **options)
        return "Generating" in capsys.readouterr().err

    assert not shown(["a", "b"])
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert (shown(["a", "b"]), shown(["a"]), shown(["a", "b"], quiet=True)) == (True, False, False)


def test_a_closed_engine_says_so(engine_folder):
    with redraft.Engine(engine_folder) as engine:
        stream = engine.stream("a", PARAMS)
        next(stream)
    for use in (lambda: engine.generate("a"), lambda: list(stream)):
        with pytest.raises(RedraftError, match="closed"):
            use()


def test_an_engine_runs_after_a_move_with_no_checkpoint(model, tmp_path, expected):
    engines.engine_for(model, tmp_path).close()
    shutil.rmtree(tmp_path / "model")
    shutil.rmtree(tmp_path / "drafter")
    moved = (tmp_path / "engine").rename(tmp_path / "a new é place")
    manifest = moved / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    with redraft.Engine(moved) as engine:
        assert engine.generate(PROMPTS[:1], PARAMS)[0].token_ids == expected[0]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit_manifest(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.onnx", lambda path: path.unlink(), "No such file"),
        ("model.onnx.data", lambda path: path.write_bytes(b"short"), "has 5 bytes"),
        ("model.onnx.data", flip_a_byte, "checksum"),
        ("tokenizer.json", flip_a_byte, "checksum"),
        ("manifest.json", edit_manifest(format_version=4), "newer redraft"),
        ("manifest.json", edit_manifest(end_tokens="x"), "damaged"),
    ],
)
def test_a_damaged_folder_gives_the_command_that_rebuilds_it(
    engine_folder, tmp_path, name, damage, message
):
    folder = shutil.copytree(engine_folder, tmp_path / "my engine")
    damage(folder / name)
    with pytest.raises(RedraftError, match=f"{name}.*{message}") as caught:
        redraft.Engine(folder)
    program, *arguments = shlex.split(str(caught.value).splitlines()[-1])
    assert program == "redraft"
    assert redraft_command(*arguments).status == 0
    assert (folder / "manifest.json").read_text() == (engine_folder / "manifest.json").read_text()


def test_what_is_no_engine_is_refused(tmp_path):
    with pytest.raises(RedraftError, match="not an engine.*redraft build"):
        redraft.Engine(tmp_path)
    (tmp_path / "manifest.json").write_text("[")
    with pytest.raises(RedraftError, match="not valid JSON.*redraft build"):
        redraft.Engine(tmp_path)


def test_libraries_are_loaded_only_when_they_are_needed():
    script = (
        "import sys, redraft, redraft.cli; assert 'torch' not in sys.modules; redraft.Engine; "
        "from redraft.runtime.worker.executors import onnxruntime, tensorrt; "
        "upper = ('redraft.builder', 'redraft.models', 'polygraphy', 'tensorrt'); "
        "print([name for name in sys.modules if name.startswith(upper)])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
