"""Run the application that `serve run` loads, behind Ray's own proxy, and print what it did."""

import json
import sys
from socket import create_server

from redraft.server.replicas import application
from redraft.server.replicas.local import private_ray
from tests.support.server import NAME, clients

with private_ray(cores=2):
    import ray
    from ray import serve

    arguments = {"folder": sys.argv[1], "name": NAME, "cores": "2", "max_replicas": "2"}
    with create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(application(arguments))
    with clients(port, "key") as server:
        fields = {"prompt": "abc", "max_tokens": 9, "seed": 5, "extra_body": {"ignore_eos": True}}
        events = server.client.completions.create(model=NAME, stream=True, **fields)
        groups = ray.util.placement_group_table().values()
        report = {
            "text": "".join(event.choices[0].text for event in events),
            "without a key": server.http.get("/v1/models").status_code,
            "placement groups": [[*group["bundles"].values()] for group in groups],
        }
print(json.dumps(report))
