"""Where the public classes were in release 0.1, for programs and pickles."""
