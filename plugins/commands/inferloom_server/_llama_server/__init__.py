"""Lets a llama-server's command line and environment start this server.

`table` says what each of its flags means here, and `translation` rewrites the arguments.
"""

from inferloom_server._llama_server.translation import accept_llama_servers_set_up

__all__ = ["accept_llama_servers_set_up"]
