"""Quantized checkpoints as they are published. Each writer returns the model that its files mean.

compressed-tensors writes its own. GPTQ and AWQ are written from their layouts, since GPTQModel
needs another torch and AutoAWQ is no longer maintained. So is ModelOpt's, since that library needs
an older transformers.
"""

import copy
import json
import zlib

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # of eight, from a word's lowest nibble up
_FP4_LEVELS = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def rewrite(model, folder, config, encode):
    """`encode(module, weight)` gives a matrix's tensors, and the weight that they stand for."""
    path = tiny.save(model, folder) / "model.safetensors"
    plain, stored = load_file(path), {}
    for name, weight in list(plain.items()):
        if name.endswith(("_proj.weight", "_qkvz.weight", "w1.weight", "w2.weight", "w3.weight")):
            tensors, plain[name] = encode(module := name.removesuffix(".weight"), weight)
            stored |= {f"{module}.{part}": x.contiguous() for part, x in tensors.items()}
        else:
            stored[name] = weight
    meant = type(model).from_pretrained(None, config=model.config, state_dict=plain)
    save_file(stored, path)
    set_quantization(folder, config)
    return meant


def set_quantization(folder, config):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def _rounded(weight, groups, bits, symmetric):
    """Codes [in, out], and zeros and scales [groups, out], and the weight."""
    parts, most = [weight.T[groups == g] for g in range(int(groups.max()) + 1)], 2**bits - 1
    low, high = (torch.stack([f(part, 0) for part in parts]) for f in (torch.amin, torch.amax))
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / most).half()
    zeros = (-low / scales).round().clamp(0, most).long()
    zeros[:, ::16] = 0  # which GPTQ's first format cannot store without borrowing
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, most).long()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales.float()[groups]).T


def _words(values, bits, places=None):
    """Packed along the last axis."""
    runs = values.unflatten(-1, (-1, 32 // bits))
    places = places or range(32 // bits)
    return sum(runs[..., place] << bits * i for i, place in enumerate(places)).int()


def gptq(
    model, folder, bits=4, group_size=32, sym=True, desc_act=False, version="gptq", as_qwen=False
):
    def encode(module, weight):
        columns = weight.shape[1]
        groups = torch.arange(columns) // (columns if group_size == -1 else group_size)
        if desc_act:  # matrices with one input have one order, unless it is "apart"
            seed = zlib.crc32(module.encode()) if desc_act == "apart" else columns
            groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(seed))]
        codes, zeros, scales, meant = _rounded(weight, groups, bits, sym)
        ones = _words(torch.ones_like(zeros), bits) * (version == "gptq" and not as_qwen)
        return {
            "qweight": _words(codes.T, bits).T,
            "qzeros": _words(zeros, bits) - ones,
            "scales": scales,
            "g_idx": groups.int(),
            "bias": torch.zeros(len(weight)),
        }, meant

    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": bool(desc_act)}
    config |= {"quant_method": "gptq", "checkpoint_format": version}
    return rewrite(model, folder, config, encode)


def awq(model, folder):
    def encode(module, weight):
        groups = torch.arange(weight.shape[1]) // 32
        codes, zeros, scales, meant = _rounded(weight, groups, 4, symmetric=False)
        qweight, qzeros = (_words(x, 4, _AWQ_OUTPUTS) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, meant

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return rewrite(model, folder, config | {"zero_point": True}, encode)


def fine_grained_fp8(model, folder):
    """transformers says what the files mean, since on a CPU it expands them."""

    def encode(module, weight):
        blocks = weight.unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
        return {"weight": codes, "weight_scale_inv": scales[:, 0, :, 0]}, weight

    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    rewrite(model, folder, config | {"weight_block_size": [32, 32]}, encode)
    return _expanded_by_transformers(folder, transformers.FineGrainedFP8Config)


def mxfp4(model, folder):
    path, rng = tiny.save(model, folder) / "model.safetensors", torch.Generator().manual_seed(0)
    stored = load_file(path)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        shape = (experts, rows, columns // 32)
        stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=rng).byte()
        stored[f"{name}_scales"] = torch.randint(119, 123, shape, generator=rng).byte()
    save_file(stored, path)
    set_quantization(folder, {"quant_method": "mxfp4"})
    return _expanded_by_transformers(folder, transformers.Mxfp4Config)


def _expanded_by_transformers(folder, kind):
    pytest.importorskip("accelerate")
    options = {"quantization_config": kind(dequantize=True), "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float()


@torch.no_grad()
def compressed(model, folder, activations=None, **weights):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    coded, meant = copy.deepcopy(model), copy.deepcopy(model)
    quantization.apply_quantization_config(coded, config)
    for name, module in coded.named_modules():
        if own := getattr(module, "quantization_scheme", None):
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            blocks = module.weight.unflatten(0, (rows, -1)).unflatten(2, (columns, -1))
            found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own.weights)
            stored = (module.weight_scale, module.weight_zero_point)
            for parameter, value in zip(stored, found, strict=True):
                parameter.copy_(value.view(parameter.shape))
            rounded = quantization.fake_quantize(module.weight, *stored, own.weights)
            meant.get_submodule(name).weight.copy_(rounded)
    compressor = library.ModelCompressor.from_pretrained_model(coded)
    compressor.compress_model(coded)
    compressor.update_config(tiny.save(coded, folder))
    return meant


def modelopt(model, folder, algorithm="NVFP4", own_file=False):
    """MIXED_PRECISION has fp8 in attention and NVFP4 in the MLPs, as NVIDIA's releases do."""
    layers = {}

    def encode(module, weight):
        own = algorithm
        if algorithm == "MIXED_PRECISION":
            own = "W4A16_NVFP4" if ".mlp." in module else "FP8"
        layers[module] = {"quant_algo": own}
        tensors, meant = _nvfp4(weight) if "NVFP4" in own else _modelopt_fp8(weight, own)
        unused = ["input_scale", "k_scale"] if module.endswith("k_proj") else ["input_scale"]
        return tensors | {part: torch.tensor(0.5) for part in unused}, meant

    meant = rewrite(model, folder, None, encode)
    config = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    if algorithm == "FP8_PB_WO":
        config["group_size"] = 32
    if own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": config}))
    else:
        set_quantization(folder, config | {"quant_method": "modelopt"})
    return meant


def _nvfp4(weight):
    blocks = weight.unflatten(1, (-1, 16))
    overall = weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / overall).to(torch.float8_e4m3fn)
    steps = (scales.float() * overall)[..., None]
    codes = ((blocks / steps)[..., None] - _FP4_LEVELS).abs().argmin(-1)
    pairs = codes.flatten(1).byte()
    packed = pairs[:, 0::2] + 16 * pairs[:, 1::2]
    tensors = {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}
    return tensors, (_FP4_LEVELS[codes] * steps).flatten(1)


def _modelopt_fp8(weight, algorithm):
    rows, columns = weight.shape
    block, stored_shape = {
        "FP8": ((rows, columns), ()),
        "FP8_PER_CHANNEL_PER_TOKEN": ((1, columns), (rows,)),
        "FP8_PB_WO": ((32, 32), (rows // 32, 1, columns // 32, 1)),
    }[algorithm]
    blocks = weight.unflatten(0, (-1, block[0])).unflatten(2, (-1, block[1]))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.view(rows, columns), "weight_scale": scales.view(stored_shape)}
    return tensors, (codes.float() * scales).view(rows, columns)
