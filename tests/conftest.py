import dataclasses
import functools

import pytest
import torch
import transformers
from hypothesis import settings

from redraft.builder import resolve, tracing
from tests.support import engines, tiny

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def _remembered(trace, key):
    """Tracing takes seconds and depends on shapes alone, so equal shapes share one trace."""
    traces = {}

    @functools.wraps(trace)
    def remembered(*arguments):
        if (found := key(*arguments)) not in traces:
            traces[found] = trace(*arguments)
        return traces[found].clone()

    return remembered


def _outside_the_layers(config, signature):
    inner = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias", "qk_norm", "mlp_size", "heads"))
    decoder = dataclasses.replace(config.decoder, **inner)
    return dataclasses.replace(
        config, decoder=decoder, quantize=bool(config.quantize)
    ), signature.inputs


def _inside_a_layer(config):
    decoder = dataclasses.replace(config.decoder, windows=(), tied_head=None, vocab_size=None)
    return decoder, config.dtype, config.quantize, config.capacity


@pytest.fixture(scope="session", autouse=True)
def quick_builds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "trace_frame", _remembered(tracing.trace_frame, _outside_the_layers))
        patch.setattr(tracing, "trace_layer", _remembered(tracing.trace_layer, _inside_a_layer))
        # Short chunks, so that even short prompts take several.
        for name in ("_FOR_CPU", "_FOR_GPU"):
            patch.setattr(
                resolve, name, dataclasses.replace(getattr(resolve, name), prompt_chunk=16)
            )
        yield


@pytest.fixture(scope="session")
def model():
    return tiny.random_model()


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def drafter(model, tmp_path_factory):
    return tiny.save_bigram_drafter(model, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="session")
def engine_folder(checkpoint, drafter, tmp_path_factory):
    return engines.build(checkpoint, tmp_path_factory.mktemp("built") / "engine", drafter=drafter)


@pytest.fixture(scope="session", params=engines.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def engine(model, backend, tmp_path_factory):
    """The random model with a fair drafter, on each back end."""
    return engines.engine_for(model, tmp_path_factory.mktemp("engine"), backend)


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """After "a" it writes "bcd...", with a drafter that is always right."""
    return engines.engine_for(
        tiny.reciting_model(), tmp_path_factory.mktemp("reciter"), sharpness=50
    )
