from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from redraft.cli.common import AsJson, EngineFolder, MovedModel, PromptFile, print_json, print_table
from redraft.errors import RedraftError
from redraft.progress import Reporter

FAULT = 1


def verify(
    folder: EngineFolder,
    prompts: PromptFile = None,
    max_tokens: Annotated[int, Option(help="New tokens for each prompt.")] = 48,
    model: MovedModel = None,
    as_json: AsJson = False,
) -> None:
    """Check an engine against transformers and against plain decoding.

    Exits with 0 if the texts agree or differ by rounding alone, 1 at a fault, and 2 if the check
    could not be made.
    """
    from redraft.tools.verify import verify_engine

    try:
        report = verify_engine(folder, prompts, max_tokens, model, Reporter())
    except (MemoryError, OSError, RuntimeError) as cause:  # uncaught, it would exit as a fault does
        raise RedraftError(f"The check could not be made: {cause!r}") from cause
    if as_json:
        differences = [asdict(d) | {"is_fault": d.is_fault} for d in report.differences]
        print_json(asdict(report) | {"differences": differences, "passed": report.passed})
        raise Exit(0 if report.passed else FAULT)

    checks = [
        (check, str(tokens), str(sum(d.check == check for d in report.differences)))
        for check, tokens in report.compared.items()
    ]
    print_table("Checks", [("check", "tokens compared", "differences"), *checks])
    rows = [
        (
            *(d.check, str(d.prompt), str(d.position)),
            *(
                f"{token} {text!r}"
                for token, text in zip((d.token, d.expected), d.texts, strict=True)
            ),
            *(f"{d.gap:.3g}", f"{d.tolerance:.3g}", "FAULT" if d.is_fault else "rounding"),
        )
        for d in report.differences
    ]
    if rows:
        header = (
            "check",
            "prompt",
            "position",
            "token",
            "expected",
            "logit gap",
            "limit",
            "verdict",
        )
        print_table("Differences", [header, *rows])
    print(
        f"Against the unquantized checkpoint in fp32: KL divergence {report.kl_divergence:.2g} "
        f"nats, top-1 agreement {report.top1_agreement:.1%}."
    )
    if not report.passed:
        print("Failed: a difference is too large to be rounding.")
        raise Exit(FAULT)
    print(f"Passed: the texts {'differ by rounding alone' if rows else 'are identical'}.")
