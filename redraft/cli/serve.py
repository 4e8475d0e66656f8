"""`redraft serve`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft import checks
from redraft.cli.common import EngineFolder, entries, text_file
from redraft.errors import BackendError
from redraft.progress import Reporter

_GENERATION_CONFIGS = checks.one_of(("openai", "model"))


def serve(
    folder: EngineFolder,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    name: Annotated[
        str | None, Option(help="The model's name in the API. Default: the checkpoint's.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=0, help="Requests that may wait for the batch. More get a 429.")
    ] = 128,
    generation_config: Annotated[
        str,
        Option(
            metavar=_GENERATION_CONFIGS.metavar, help="Whose sampling defaults fill in a request."
        ),
    ] = "openai",
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template to use in place of the model's.")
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
) -> None:
    """Serve an engine through the OpenAI API. If REDRAFT_API_KEY is set, callers must send it."""
    checks.validate(Annotated[str, _GENERATION_CONFIGS], generation_config, "--generation-config")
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
        use_model_defaults=generation_config == "model",
        chat_template=template,
        origins=[origin.strip() for origin in entries(allowed_origins)],
        access_log=access_log,
    )
    serve_engine(folder, options, Reporter(), host=host, port=port, replicas=replicas)
