"""`redraft serve`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from redraft import checks
from redraft.cli.common import entries, flags_of, text_file
from redraft.cli.engines import ModelOrEngine, choose_engine, engine_folder
from redraft.errors import BackendError
from redraft.format.recipe import Recipe
from redraft.progress import Reporter

_GENERATION_CONFIGS = checks.one_of(("openai", "model"))


@flags_of(Recipe)
def serve(
    model: ModelOrEngine,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    name: Annotated[
        str | None, Option(help="The model's name in the API. Default: the checkpoint's.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, help="Requests that may wait for the batch. More get a 429.")
    ] = 128,
    generation_config: Annotated[
        str | None,
        Option(
            metavar=_GENERATION_CONFIGS.metavar,
            help="Whose sampling defaults fill in a request. Default: the model's, if it has any.",
        ),
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
    ] = None,
    tool_call_parser: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The format of the model's tool calls, such as hermes or qwen3_xml. "
            "Default: learn it from the chat template.",
        ),
    ] = None,
    reasoning_parser: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The format of the model's thoughts, such as qwen3, or none. "
            "Default: learn it from the chat template.",
        ),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN,...", help="Web pages that may call the server (CORS). * is all."),
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, max=256, help="Run this many engines, on Ray Serve.")
    ] = None,
    access_log: Annotated[
        bool, Option("--access-log", help="Log each call, without its text, as a line of JSON.")
    ] = False,
    **build_flags: Any,
) -> None:
    """Serve an engine or a model over HTTP.

    With a model, it takes the flags of `build` too. If REDRAFT_API_KEY is set, callers must send
    it.
    """
    chosen = choose_engine(model, build_flags)
    config_kind = Annotated[str | None, _GENERATION_CONFIGS]
    checks.validate(config_kind, generation_config, "--generation-config")
    for package in ("fastapi", "uvicorn", "prometheus_client"):
        if find_spec(package) is None:
            raise BackendError(f"Serving needs {package}. Run pip install 'redraft[serve]'")
    if replicas and find_spec("ray") is None:
        raise BackendError("--replicas needs Ray Serve. Run pip install 'redraft[ray]'")
    from redraft.server.options import ServeOptions
    from redraft.server.serve import serve_engine

    template = text_file("--chat-template", chat_template) if chat_template else None
    options = ServeOptions(
        name=name,
        max_queue=max_queue,
        use_model_defaults=None if generation_config is None else generation_config == "model",
        chat_template=template,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        origins=[origin.strip() for origin in entries(allowed_origins)],
        access_log=access_log,
    )
    if isinstance(chosen, Recipe):
        _check_before_building(host, port)
    with engine_folder(chosen, replicas or 1) as folder:
        serve_engine(folder, options, Reporter(), host=host, port=port, replicas=replicas)


def _check_before_building(host: str, port: int) -> None:
    """Refuse a bad key or a port in use now, and not after a build that may take an hour."""
    from redraft.runtime.distributed.torchrun import launched_rank
    from redraft.server.options import api_key_from_environment
    from redraft.server.serve import listen

    api_key_from_environment()
    if not launched_rank():  # under torchrun, only the first rank listens
        listen(host, port).close()
