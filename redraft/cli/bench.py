"""`redraft bench`: its flags, and the tables that it prints."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redraft.cli.common import AsJson, EngineFolder, MovedModel, PromptFile, print_json, print_table
from redraft.progress import Reporter
from redraft.runtime.params import SamplingParams

if TYPE_CHECKING:
    from redraft.tools.race import ContenderFigures, RaceResults

_HEADER = (
    "",
    "tokens/s",
    "speed-up",
    "by prompt",
    "tokens/step",
    "first token",
    "bandwidth",
    "host",
    "same text",
)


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


def print_results(results: "RaceResults") -> None:
    """Print a table of each contender's figures, and one of the speed-ups by category."""
    contenders = results.contenders
    title = f"{results.prompts} prompts, {results.tokens} tokens"
    if results.bandwidth:
        title += f"; the memory reads {results.bandwidth / 1e9:.1f} GB/s"
    rows = [_row(name, figures, results.prompts) for name, figures in contenders.items()]
    print_table(title, [_HEADER, *rows])

    baseline, *others = contenders
    rows = [("", *others)]
    for category in contenders[baseline].speedup_by_category:
        cells = [_speedup_cell(contenders[name], category) for name in others]
        rows.append((category, *cells))
    print_table("Speed-up by category, and by prompt within it", rows)


def _row(name: str, figures: "ContenderFigures", prompt_count: int) -> tuple[str, ...]:
    """One contender's cells, in the order of _HEADER."""
    least, most = figures.speedup_range
    return (
        name,
        f"{figures.tokens_per_second:.1f}",
        f"{figures.speedup:.2f}",
        f"{least:.2f} to {most:.2f}",
        f"{figures.tokens_per_step:.2f}",
        f"{figures.time_to_first_token * 1000:.0f} ms",
        _percentage(figures.bandwidth_share),
        _percentage(figures.host_share),
        f"{figures.same_text} of {prompt_count}",
    )


def _percentage(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _speedup_cell(figures: "ContenderFigures", category: str) -> str:
    least, most = figures.speedup_range_by_category[category]
    return f"{figures.speedup_by_category[category]:.2f} ({least:.2f} to {most:.2f})"
