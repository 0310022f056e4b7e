"""Remote devices: a server, a process for each of its connections, and the client's stand-ins."""
