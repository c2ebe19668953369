"""From facts to findings: the engine, and a file for each kind."""
