from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redraft.cli.common import AsJson, EngineFolder, MovedModel, PromptFile, print_json, print_table
from redraft.progress import Reporter
from redraft.runtime.params import SamplingParams

if TYPE_CHECKING:
    from redraft.tools.race import Figures, Results


def bench(
    folder: EngineFolder,
    prompts: PromptFile = None,
    every: Annotated[int, Option(min=1, help="Take every n-th prompt.")] = 1,
    max_tokens: Annotated[int, Option(min=2, help="New tokens for each prompt.")] = 128,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="As in `redraft run`.")] = 1.0,
    tree_size: Annotated[
        list[int] | None, Option(metavar="N", help="Also time a tree of N nodes. May be repeated.")
    ] = None,
    against: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Also time this other engine. May be repeated."),
    ] = None,
    transformers: Annotated[
        bool, Option("--transformers", help="Also time transformers' generate, assisted too.")
    ] = False,
    model: MovedModel = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw speed against tree size: .svg or .png.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time an engine against plain decoding. It runs at batch 1, interleaved."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p)
    from redraft.tools.bench import bench_engine

    results = bench_engine(
        folder,
        params,
        Reporter(),
        prompts=prompts,
        every=every,
        tree_sizes=tree_size or (),
        against=against or (),
        transformers=transformers,
        model=model,
        plot=plot,
    )
    if as_json:
        print_json(asdict(results))
    else:
        print_results(results)


def print_results(results: "Results") -> None:
    contenders = results.contenders
    header = (
        *("", "tokens/s", "speed-up", "by prompt", "tokens/step", "first token"),
        *("bandwidth", "host", "same text"),
    )
    rows: list[tuple[str, ...]] = [
        (
            *(name, f"{f.tokens_per_second:.1f}", f"{f.speedup:.2f}"),
            "{:.2f} to {:.2f}".format(*f.speedup_range),
            *(f"{f.tokens_per_step:.2f}", f"{f.time_to_first_token * 1000:.0f} ms"),
            *(
                "" if share is None else f"{share:.1%}"
                for share in (f.bandwidth_share, f.host_share)
            ),
            f"{f.same_text} of {results.prompts}",
        )
        for name, f in contenders.items()
    ]
    title = f"{results.prompts} prompts, {results.tokens} tokens"
    title += f"; the memory reads {results.bandwidth / 1e9:.1f} GB/s" if results.bandwidth else ""
    print_table(title, [header, *rows])
    baseline, *others = contenders
    rows = [
        (category, *(_speedup_in(category, contenders[name]) for name in others))
        for category in contenders[baseline].speedup_by_category
    ]
    print_table("Speed-up by category, and by prompt within it", [("", *others), *rows])


def _speedup_in(category: str, figures: "Figures") -> str:
    least, most = figures.speedup_range_by_category[category]
    return f"{figures.speedup_by_category[category]:.2f} ({least:.2f} to {most:.2f})"
