"""`redraft verify`: its flags, and the report that it prints."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from redraft.cli.common import AsJson, EngineFolder, MovedModel, PromptFile, print_json, print_table
from redraft.errors import OptionError, RedraftError
from redraft.progress import Reporter

if TYPE_CHECKING:
    from redraft.tools.acceptance import Acceptance
    from redraft.tools.layers import LayerCheck
    from redraft.tools.verify import Difference, VerifyReport

EXIT_FAULT = 1
_DEFAULT_MAX_TOKENS = 48
_DIFFERENCES_HEADER = (
    "check",
    "prompt",
    "position",
    "token",
    "expected",
    "logit gap",
    "limit",
    "verdict",
)


def verify(
    folder: EngineFolder,
    prompts: PromptFile = None,
    max_tokens: Annotated[
        int | None, Option(help="New tokens for each prompt. Default: 48.")
    ] = None,
    layers: Annotated[
        bool,
        Option("--layers", help="Compare each layer on the prompts, and name the first to differ."),
    ] = False,
    model: MovedModel = None,
    as_json: AsJson = False,
) -> None:
    """Check an engine against transformers and against plain decoding.

    Exits with 0 if the texts agree or differ by rounding alone, 1 at a fault, and 2 if the check
    could not be made.
    """
    if layers and max_tokens is not None:
        raise OptionError("--layers reads the prompts and writes nothing. Drop --max-tokens.")
    from redraft.tools.layers import compare_layers
    from redraft.tools.verify import verify_engine

    if max_tokens is None:
        max_tokens = _DEFAULT_MAX_TOKENS
    try:
        if layers:
            layer_checks = compare_layers(folder, prompts, model, Reporter())
        else:
            report = verify_engine(folder, prompts, max_tokens, model, Reporter())
    except (MemoryError, OSError, RuntimeError) as cause:
        # If it were not caught, Python would exit with 1, which means a fault in the engine.
        raise RedraftError(f"The check could not be made: {cause!r}") from cause

    if layers:
        _print_layer_checks(layer_checks, as_json)
        passed = all(check.agrees for check in layer_checks)
    else:
        _warn_if_near_chance(report.acceptance)
        if as_json:
            _print_report_as_json(report)
        else:
            _print_report(report)
        passed = report.passed
    raise Exit(0 if passed else EXIT_FAULT)


def _print_layer_checks(checks: "list[LayerCheck]", as_json: bool) -> None:
    first_fault = next((check.name for check in checks if not check.agrees), None)
    passed = first_fault is None
    if as_json:
        layers = [asdict(check) for check in checks]
        print_json({"layers": layers, "first_fault": first_fault, "passed": passed})
        return
    rows = [("", "error", "limit", "")]
    for check in checks:
        verdict = "" if check.agrees else "FAULT"
        rows.append((check.name, f"{check.error:.2g}", f"{check.limit:.2g}", verdict))
    print_table("Layers", rows)
    if passed:
        print("Passed: every layer agrees.")
    else:
        print(f"Failed: the first to differ is {first_fault}.")


def _warn_if_near_chance(acceptance: "Acceptance | None") -> None:
    if acceptance and acceptance.near_chance:
        Reporter().say(
            f"Warning: the drafter is near chance. {acceptance.by_depth[0]:.0%} of steps accept a "
            f"draft, and guessing the commonest tokens would give {acceptance.chance:.0%}. This "
            "costs only speed. Check that it was trained for this model, and a head's layer ids."
        )


def _print_report_as_json(report: "VerifyReport") -> None:
    differences = [
        asdict(difference) | {"is_fault": difference.is_fault} for difference in report.differences
    ]
    print_json(asdict(report) | {"differences": differences, "passed": report.passed})


def _print_report(report: "VerifyReport") -> None:
    differences_by_check = Counter(difference.check for difference in report.differences)
    check_rows = [
        (check, str(tokens), str(differences_by_check[check]))
        for check, tokens in report.compared.items()
    ]
    print_table("Checks", [("check", "tokens compared", "differences"), *check_rows])
    if report.differences:
        difference_rows = [_difference_row(difference) for difference in report.differences]
        print_table("Differences", [_DIFFERENCES_HEADER, *difference_rows])
    if report.acceptance:
        _print_acceptance(report.acceptance)
    print(
        f"Against the unquantized checkpoint in fp32: KL divergence {report.kl_divergence:.2g} "
        f"nats, top-1 agreement {report.top1_agreement:.1%}."
    )
    if not report.passed:
        print("Failed: a difference is too large to be rounding. --layers finds where it begins.")
    elif report.differences:
        print("Passed: the texts differ by rounding alone.")
    else:
        print("Passed: the texts are identical.")


def _difference_row(difference: "Difference") -> tuple[str, ...]:
    """One difference's cells, in the order of _DIFFERENCES_HEADER."""
    text, expected_text = difference.texts
    return (
        difference.check,
        str(difference.prompt),
        str(difference.position),
        f"{difference.token} {text!r}",
        f"{difference.expected} {expected_text!r}",
        f"{difference.gap:.3g}",
        f"{difference.tolerance:.3g}",
        "FAULT" if difference.is_fault else "rounding",
    )


def _print_acceptance(acceptance: "Acceptance") -> None:
    rows = [(str(depth), f"{share:.0%}") for depth, share in enumerate(acceptance.by_depth, 1)]
    print_table("Acceptance", [("depth", f"share of {acceptance.steps} steps"), *rows])
