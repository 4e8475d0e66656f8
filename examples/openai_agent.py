"""An agent of OpenAI's Agents SDK, which calls a tool and returns a typed result.

pip install openai-agents
redraft build ibm-granite/granite-4.0-350m --out engine
redraft serve engine
python examples/openai_agent.py [QUESTION] [--model MODEL] [--url URL]
"""

import argparse

from agents import (
    Agent,
    ModelSettings,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from pydantic import BaseModel

parser = argparse.ArgumentParser(description="Ask an agent about the weather.")
parser.add_argument("question", nargs="?", default="What is the weather in Oslo?")
parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
arguments = parser.parse_args()

WEATHER = {"Oslo": "-3 C, snow", "Lima": "19 C, fog", "Cairo": "31 C, sun"}


class Report(BaseModel):
    city: str
    celsius: int
    sky: str


@function_tool
def weather(city: str) -> str:
    """Get today's weather in a city."""
    print(f"weather({city!r})")
    return WEATHER.get(city, "No station there.")


set_tracing_disabled(True)  # or the SDK would send each run to OpenAI
client = AsyncOpenAI(base_url=arguments.url, api_key="none")
agent = Agent(
    name="Forecaster",
    model=OpenAIResponsesModel(arguments.model, client),
    model_settings=ModelSettings(temperature=0, max_tokens=128),
    tools=[weather],
    output_type=Report,
)
print(repr(Runner.run_sync(agent, arguments.question).final_output))
