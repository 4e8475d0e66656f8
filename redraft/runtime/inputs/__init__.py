"""From a prompt, a chat or its tools to a request: one path for Python, the CLI and the server."""
